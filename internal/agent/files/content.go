package files

import (
	"cmp"
	"io"
	"math"

	"golang.org/x/sys/unix"

	"github.com/dsec-sandbox/dsec/internal/agent/rootfs"
	"github.com/dsec-sandbox/dsec/internal/agent/wire"
)

// Read sends a file's description and then its bytes.
func Read(s Stream, req *wire.Read) (wire.Message, error) {
	return nil, act("read", req.Path, "", func(a *actor) error {
		var st unix.Stat_t
		file, err := rootfs.OpenFile(unix.AT_FDCWD, a.path, unix.O_RDONLY, 0, &st)
		if err != nil {
			return err
		}
		defer file.Close()
		info := a.describe(&st, a.path)
		if err := s.Send(&info); err != nil {
			return err
		}
		// Stop at the size that was announced: a log that grows would never end.
		length := min(cmp.Or(req.Length, math.MaxInt64), st.Size-req.Offset)
		if length <= 0 {
			return nil
		}
		_, err = io.CopyBuffer(s, io.NewSectionReader(file, req.Offset, length), make([]byte, min(length, wire.MaxData)))
		return err
	})
}

// Write replaces a file's contents in place, so that its links and open descriptors see them.
func Write(s Stream, req *wire.Write) (wire.Message, error) {
	var info wire.FileInfo
	return &info, act("write", req.Path, req.Owner, func(a *actor) error {
		dir, name, err := a.parent(a.path, req.Parents)
		if err != nil {
			return err
		}
		defer unix.Close(dir)
		var st unix.Stat_t
		file, err := rootfs.OpenFile(dir, name, unix.O_WRONLY|unix.O_CREAT, cmp.Or(req.Mode&0o777, 0o644), &st)
		if err != nil {
			return err
		}
		defer file.Close()
		if st.Size > 0 {
			if err := file.Truncate(0); err != nil {
				return err
			}
		}
		if _, err := io.Copy(file, s); err != nil {
			return err
		}
		fd := int(file.Fd())
		if req.SetAttributes {
			if err := replaceAttributes(fd, req.Attributes); err != nil {
				return err
			}
		}
		if err := a.settle(fd, req.Mode); err != nil {
			return err
		}
		info, err = a.stat(fd, "", a.path)
		return err
	})
}

// settle sets the owner and then any mode, since a change of owner clears the setuid bit.
func (a *actor) settle(fd int, mode uint32) error {
	if err := a.give(fd, ""); err != nil || mode == 0 {
		return err
	}
	return unix.Fchmod(fd, mode&0o7777)
}
