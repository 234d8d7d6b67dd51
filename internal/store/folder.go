package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

const (
	// uploadsDir holds objects until they are whole. Its presence also tells a missing object from
	// a shared filesystem that has gone away.
	uploadsDir = ".uploads"
	// abandonedAfter is how long an upload may go unwritten before its writer counts as dead.
	abandonedAfter = 24 * time.Hour
)

// folder is a store in a folder that other machines may share. It relies on rename alone.
type folder struct{ root string }

func openFolder(dir string) (Store, error) {
	root, err := filepath.Abs(dir)
	if err == nil {
		err = os.MkdirAll(filepath.Join(root, uploadsDir), 0o700)
	}
	if err != nil {
		return nil, fmt.Errorf("open store: %w", err)
	}
	f := &folder{root: root}
	f.dropAbandoned()
	return f, nil
}

func (f *folder) dropAbandoned() {
	dir := filepath.Join(f.root, uploadsDir)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > abandonedAfter {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}

func (f *folder) Location() string { return f.root }

func (f *folder) path(ctx context.Context, key string) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	return filepath.Join(f.root, key), checkKey(key)
}

func (f *folder) Put(ctx context.Context, key string, r io.Reader, size int64) error {
	path, err := f.path(ctx, key)
	if err != nil {
		return err
	}
	upload := filepath.Join(f.root, uploadsDir, rand.Text())
	if err = writeSynced(upload, r, size); err == nil {
		err = f.install(upload, path)
	}
	if err != nil {
		_ = os.Remove(upload)
		return unavailable("write", key, err)
	}
	return nil
}

func writeSynced(path string, r io.Reader, size int64) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	// 3FS and NFS want large writes.
	buf := make([]byte, min(size+1, 1<<20))
	n, err := io.CopyBuffer(struct{ io.Writer }{file}, io.LimitReader(r, size), buf)
	if err == nil && n < size {
		err = io.ErrUnexpectedEOF
	}
	if err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}

// install renames an upload into place, and syncs each folder that changed.
func (f *folder) install(upload, path string) error {
	dir := filepath.Dir(path)
	top := dir
	err := os.Rename(upload, path)
	// Delete removes folders that it empties, so one can vanish between the two steps.
	for try := 0; try < 100 && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrExist)); try++ {
		top = f.root
		if err = os.MkdirAll(dir, 0o700); err == nil {
			err = os.Rename(upload, path)
		}
	}
	for ; err == nil && len(dir) >= len(top); dir = filepath.Dir(dir) {
		if err = syncDir(dir); dir == top {
			break
		}
	}
	return err
}

func syncDir(dir string) error {
	file, err := os.Open(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The object has been deleted already.
	} else if err != nil {
		return err
	}
	defer file.Close()
	// Some network filesystems commit a rename at once and cannot sync a folder.
	if err := file.Sync(); !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

func (f *folder) Get(ctx context.Context, key string, offset, n int64) (io.ReadCloser, error) {
	path, err := f.path(ctx, key)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, f.classify("read", key, err)
	}
	if n < 0 {
		n = math.MaxInt64 - offset
	}
	return readCloser{io.NewSectionReader(file, offset, n), file}, nil
}

func (f *folder) Stat(ctx context.Context, key string) (Object, error) {
	path, err := f.path(ctx, key)
	if err != nil {
		return Object{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return Object{}, f.classify("stat", key, err)
	}
	if info.IsDir() {
		return Object{}, notFound(key)
	}
	return Object{Key: key, Size: info.Size(), Modified: info.ModTime()}, nil
}

func (f *folder) Delete(ctx context.Context, key string) error {
	path, err := f.path(ctx, key)
	if err != nil {
		return err
	}
	if err := os.Remove(path); err != nil && !f.absent(err) {
		return unavailable("delete", key, err)
	}
	for dir := filepath.Dir(path); dir != f.root && syscall.Rmdir(dir) == nil; {
		dir = filepath.Dir(dir)
	}
	return nil
}

// absent reports whether err means that an object is missing from a store that is still there.
func (f *folder) absent(err error) bool {
	if !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	_, err = os.Stat(filepath.Join(f.root, uploadsDir))
	return err == nil
}

func (f *folder) classify(verb, key string, err error) error {
	if f.absent(err) {
		return notFound(key)
	}
	return unavailable(verb, key, err)
}
