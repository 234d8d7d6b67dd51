package upper

import (
	"context"
	"io/fs"

	"golang.org/x/sys/unix"
)

// leastFileSize is what an empty file counts as, since a disk runs out of inodes too.
const leastFileSize = 4096

// Size returns the disk space that a folder's contents take. They may change meanwhile.
func Size(ctx context.Context, path string) (int64, error) {
	dir, err := openDir(unix.AT_FDCWD, path)
	if err != nil {
		return 0, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	w := walk{dir: dir, linked: map[uint64]bool{}}
	defer func() { _ = unix.Close(w.dir) }()
	for w.visit(); len(w.levels) > 0 && ctx.Err() == nil; {
		w.step()
	}
	return w.size, ctx.Err()
}

// walk holds only the folder that it is in, and climbs back by "..".
type walk struct {
	dir    int
	levels []level
	size   int64
	linked map[uint64]bool // files with several names that have been counted
}

type level struct {
	inode   uint64
	pending []string // folders in it that are still to visit
}

func (w *walk) visit() {
	var stat unix.Stat_t
	_ = unix.Fstat(w.dir, &stat) // cannot fail on an open folder
	here := level{inode: stat.Ino}
	for names, _ := nextNames(w.dir); len(names) > 0; names, _ = nextNames(w.dir) {
		for _, name := range names {
			if unix.Fstatat(w.dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil || w.linked[stat.Ino] {
				continue
			}
			w.size += max(stat.Blocks*512, leastFileSize)
			if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
				here.pending = append(here.pending, name)
			} else if stat.Nlink > 1 {
				w.linked[stat.Ino] = true
			}
		}
	}
	w.levels = append(w.levels, here)
}

func (w *walk) step() {
	here := &w.levels[len(w.levels)-1]
	if last := len(here.pending) - 1; last >= 0 {
		name := here.pending[last]
		here.pending = here.pending[:last]
		if w.move(name) {
			w.visit()
		}
		return
	}
	if w.levels = w.levels[:len(w.levels)-1]; len(w.levels) == 0 {
		return
	}
	// If this folder was moved meanwhile, ".." leads elsewhere, and the count so far has to do.
	var stat unix.Stat_t
	if !w.move("..") || unix.Fstat(w.dir, &stat) != nil || stat.Ino != w.levels[len(w.levels)-1].inode {
		w.levels = nil
	}
}

func (w *walk) move(name string) bool {
	dir, err := openDir(w.dir, name)
	if err != nil {
		return false
	}
	_ = unix.Close(w.dir)
	w.dir = dir
	return true
}
