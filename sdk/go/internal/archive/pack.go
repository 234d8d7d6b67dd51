// Package archive turns a local folder into a tar, and an untrusted tar into a local folder.
package archive

import (
	"archive/tar"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Owners says who owns the files in a tar.
type Owners int

const (
	// NoOwners gives all files to root, and leaves out extended attributes and special files.
	NoOwners Owners = iota
	// CallerAsRoot gives the caller's files to root. A developer's uid means nothing in a sandbox,
	// where git would refuse a repository that has it.
	CallerAsRoot
	// KeepOwners changes nothing.
	KeepOwners
)

// Pack writes the contents of the folder dir to w. It follows no link beneath dir.
func Pack(w io.Writer, dir string, owners Owners) error { return pack(w, dir, owners, nil) }

// PackExcept writes a build's context.
func PackExcept(w io.Writer, dir string, ignore *Ignore) error { return pack(w, dir, NoOwners, ignore) }

func pack(w io.Writer, dir string, owners Owners, ignore *Ignore) error {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return err
	}
	p := packer{out: tar.NewWriter(w), owners: owners, linked: map[inode]string{}}
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == dir {
			return err
		}
		name, err := filepath.Rel(dir, path)
		if err != nil {
			return err
		}
		if skip, err := ignore.skips(filepath.ToSlash(name), entry.IsDir()); skip || err != nil {
			return err
		}
		return p.add(path, filepath.ToSlash(name), entry)
	})
	if err != nil {
		return err
	}
	return p.out.Close()
}

type inode struct{ device, number uint64 }

type packer struct {
	out    *tar.Writer
	owners Owners
	linked map[inode]string // the first name of each file that has several
}

func (p *packer) add(path, name string, entry fs.DirEntry) error {
	special := entry.Type()&(fs.ModeDevice|fs.ModeNamedPipe|fs.ModeIrregular) != 0
	if entry.Type()&fs.ModeSocket != 0 || special && p.owners == NoOwners {
		return nil
	}
	header, err := p.header(path, name, entry)
	if err != nil {
		return err
	}
	if err := p.out.WriteHeader(header); err != nil || header.Size == 0 {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := io.CopyN(p.out, file, header.Size); err != nil {
		return fmt.Errorf("send %s: %w", path, err)
	}
	return nil
}

func (p *packer) header(path, name string, entry fs.DirEntry) (*tar.Header, error) {
	info, err := entry.Info()
	if err != nil {
		return nil, err
	}
	var target string
	if entry.Type()&fs.ModeSymlink != 0 {
		if target, err = os.Readlink(path); err != nil {
			return nil, err
		}
	}
	header, err := tar.FileInfoHeader(nameless{info}, target)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	header.Name = name
	if entry.IsDir() {
		header.Name += "/"
	}
	if p.owners == NoOwners || p.owners == CallerAsRoot && header.Uid == os.Getuid() {
		header.Uid = 0
	}
	if p.owners == NoOwners || p.owners == CallerAsRoot && header.Gid == os.Getgid() {
		header.Gid = 0
	}
	if id, shared := sharedInode(info); shared && info.Mode().IsRegular() {
		if first, seen := p.linked[id]; seen {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, first, 0
			return header, nil
		}
		p.linked[id] = name
	}
	if p.owners != NoOwners {
		header.PAXRecords = xattrRecords(path)
	}
	return header, nil
}

// nameless spares each file a look-up of its owner's name, which means nothing in a sandbox.
type nameless struct{ fs.FileInfo }

func (nameless) Uname() (string, error) { return "", nil }
func (nameless) Gname() (string, error) { return "", nil }
