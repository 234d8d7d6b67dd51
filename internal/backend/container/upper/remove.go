// Package upper measures and removes the folders that sandboxes write.
//
// A sandbox chooses their shape. So no link is followed, and no depth or width costs more than a
// fixed number of descriptors.
package upper

import (
	"errors"
	"io/fs"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

var buffers = sync.Pool{New: func() any { return new([16 << 10]byte) }}

func openDir(parent int, name string) (int, error) {
	return unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
}

// nextNames returns some more of a folder's entries, and none at its end.
func nextNames(dir int) ([]string, error) {
	buffer := buffers.Get().(*[16 << 10]byte)
	defer buffers.Put(buffer)
	for {
		n, err := unix.ReadDirent(dir, buffer[:])
		if n <= 0 {
			return nil, err
		}
		if _, _, names := unix.ParseDirent(buffer[:n], -1, nil); len(names) > 0 {
			return names, nil
		}
	}
}

// Remove deletes a folder, which nothing may be writing, with all in it. A missing one is no error.
func Remove(path string) error {
	top, err := openDir(unix.AT_FDCWD, path)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err == nil {
		defer unix.Close(top)
		r := remover{top: top}
		for lifted := -1; err == nil && lifted != r.lifted; {
			lifted = r.lifted
			if _, err = unix.Seek(top, 0, 0); err == nil {
				err = r.empty(top, 0)
			}
		}
	}
	if err == nil {
		err = unix.Rmdir(path)
	}
	if err != nil {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return nil
}

type remover struct {
	top    int
	lifted int // folders that lay too deep, and were moved to the top for a later pass
}

func (r *remover) empty(dir, depth int) error {
	for {
		names, err := nextNames(dir)
		if len(names) == 0 {
			return err
		}
		for _, name := range names {
			if err := r.remove(dir, name, depth); err != nil && !errors.Is(err, unix.ENOENT) {
				return err
			}
		}
	}
}

func (r *remover) remove(parent int, name string, depth int) error {
	const maxDepth = 32
	if err := unix.Unlinkat(parent, name, 0); !errors.Is(err, unix.EISDIR) {
		return err
	}
	if err := unix.Unlinkat(parent, name, unix.AT_REMOVEDIR); !errors.Is(err, unix.ENOTEMPTY) {
		return err
	}
	for depth == maxDepth {
		r.lifted++
		err := unix.Renameat2(parent, name, r.top, "deep-"+strconv.Itoa(r.lifted), unix.RENAME_NOREPLACE)
		if !errors.Is(err, unix.EEXIST) { // left by a removal that was cut short
			return err
		}
	}
	dir, err := openDir(parent, name)
	if err != nil {
		return err
	}
	err = r.empty(dir, depth+1)
	_ = unix.Close(dir)
	if err != nil {
		return err
	}
	return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
}
