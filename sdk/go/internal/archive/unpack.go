package archive

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
)

// ErrUnsafe marks a tar that is malformed, or that tried to write outside its folder.
var ErrUnsafe = errors.New("unsafe archive")

// Unpack writes the files, folders and links of an untrusted tar into dir.
//
// Whoever reads dir later must not be led out of it either, so a symbolic link is kept only if it
// stays inside. That can be decided from its text because no link is made through another, and a
// cleaned target climbs only at its start, through real folders.
func Unpack(r io.Reader, dir string) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	in := tar.NewReader(r)
	for {
		header, err := in.Next()
		switch {
		case err == io.EOF:
			return nil
		case errors.Is(err, tar.ErrHeader):
			return fmt.Errorf("%w: %w", ErrUnsafe, err)
		case err != nil:
			return err
		}
		if err := unpackEntry(root, header, in); err != nil {
			return err
		}
	}
}

func unpackEntry(root *os.Root, header *tar.Header, data io.Reader) error {
	name := path.Clean(header.Name)
	if !filepath.IsLocal(name) {
		return fmt.Errorf("%w: %q leads out of the folder", ErrUnsafe, header.Name)
	}
	if name == "." {
		return nil
	}
	if err := makeFolders(root, path.Dir(name)); err != nil {
		return err
	}
	mode := fs.FileMode(header.Mode & 0o777)
	// Removing first means that nothing is written through a link that is already there.
	if old, err := root.Lstat(name); err == nil {
		if old.IsDir() && header.Typeflag == tar.TypeDir {
			return nil
		}
		if err := root.Remove(name); err != nil {
			return fmt.Errorf("%w: cannot replace %q: %w", ErrUnsafe, name, err)
		}
	}
	switch header.Typeflag {
	case tar.TypeDir:
		return root.Mkdir(name, mode|0o700)
	case tar.TypeReg:
		file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode|0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, data)
		return errors.Join(err, file.Close(), root.Chtimes(name, header.ModTime, header.ModTime))
	case tar.TypeSymlink:
		if target := path.Clean(header.Linkname); !path.IsAbs(target) && filepath.IsLocal(path.Join(path.Dir(name), target)) {
			return root.Symlink(target, name)
		}
	case tar.TypeLink:
		// A second name for a symbolic link would move it to where it might lead out.
		if info, err := root.Lstat(header.Linkname); err == nil && info.Mode().IsRegular() {
			return root.Link(header.Linkname, name)
		}
	}
	return nil
}

// makeFolders makes sure that dir and its parents are real folders.
func makeFolders(root *os.Root, dir string) error {
	if dir == "." {
		return nil
	}
	if err := makeFolders(root, path.Dir(dir)); err != nil {
		return err
	}
	info, err := root.Lstat(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return root.Mkdir(dir, 0o755)
	}
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%w: an entry lies beneath %q, which is not a folder", ErrUnsafe, dir)
	}
	return err
}
