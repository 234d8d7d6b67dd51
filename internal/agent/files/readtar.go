package files

import (
	"archive/tar"
	"bufio"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"path"

	"golang.org/x/sys/unix"

	"github.com/dsec-sandbox/dsec/internal/agent/rootfs"
	"github.com/dsec-sandbox/dsec/internal/agent/wire"
)

// ReadTar sends the path's description and then an archive of it. FIFOs, sockets and devices are
// left out, and hard links become separate files.
func ReadTar(s Stream, req *wire.Path) (wire.Message, error) {
	return nil, act("archive", *req, "", func(a *actor) error {
		fd, err := rootfs.Open(unix.AT_FDCWD, a.path, unix.O_PATH, 0)
		if err != nil {
			return err
		}
		root, err := a.stat(fd, "", a.path)
		_ = unix.Close(fd)
		if err = cmp.Or(err, s.Send(&root)); err != nil {
			return err
		}
		buffered := bufio.NewWriterSize(s, wire.MaxData)
		out := archiver{tar.NewWriter(buffered), make([]byte, 32<<10)}
		if root.Mode.IsDir() {
			w := walker{actor: a, stream: s, visit: func(dir int, name string, info *wire.FileInfo) error {
				return out.add(dir, name, unix.O_NOFOLLOW, relative(root.Path, info.Path), info)
			}}
			err = w.walk(a.path)
		} else if !root.Mode.IsRegular() {
			err = rootfs.ErrIrregular
		} else {
			err = out.add(unix.AT_FDCWD, a.path, 0, path.Base(root.Path), &root)
		}
		if err != nil {
			return err
		}
		return cmp.Or(out.Close(), buffered.Flush())
	})
}

type archiver struct {
	*tar.Writer
	buf []byte
}

func (out archiver) add(dir int, name string, flags int, entryName string, info *wire.FileInfo) error {
	header := &tar.Header{
		Name: entryName, Mode: int64(info.Mode.Perm()), ModTime: info.ModTime,
		Uid: int(info.UID), Gid: int(info.GID), Uname: info.Owner, Gname: info.Group,
	}
	switch {
	case info.Mode.IsDir():
		header.Typeflag, header.Name = tar.TypeDir, entryName+"/"
		return out.WriteHeader(header)
	case info.Mode&fs.ModeSymlink != 0:
		header.Typeflag, header.Linkname = tar.TypeSymlink, info.Target
		return out.WriteHeader(header)
	case !info.Mode.IsRegular():
		return nil
	}
	var st unix.Stat_t
	file, err := rootfs.OpenFile(dir, name, unix.O_RDONLY|flags, 0, &st)
	if err != nil {
		return err
	}
	defer file.Close()
	header.Typeflag, header.Size, header.Mode = tar.TypeReg, st.Size, int64(st.Mode&0o7777)
	if err := out.WriteHeader(header); err != nil {
		return err
	}
	// The header has promised a size, so a file that shrinks meanwhile is padded.
	for left := st.Size; left > 0; {
		piece := out.buf[:min(left, int64(len(out.buf)))]
		n, err := io.ReadFull(file, piece)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		clear(piece[n:])
		if _, err := out.Write(piece); err != nil {
			return err
		}
		left -= int64(len(piece))
	}
	return nil
}
