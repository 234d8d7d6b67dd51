package vmm

import (
	"bytes"
	"errors"
	"io"
	"iter"
	"os"

	"golang.org/x/sys/unix"
)

// Extent is a stretch of a file that holds data.
type Extent struct{ Offset, Length int64 }

// Extents yields all of a file but its holes.
func Extents(file *os.File) iter.Seq2[Extent, error] {
	return func(yield func(Extent, error) bool) {
		for end := int64(0); ; {
			start, err := file.Seek(end, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				return
			}
			if err == nil {
				end, err = file.Seek(start, unix.SEEK_HOLE)
			}
			if !yield(Extent{start, end - start}, err) || err != nil {
				return
			}
		}
	}
}

// Copy copies a sparse file, sharing its blocks where the filesystem can.
func Copy(from, to string) (err error) {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	dst, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dst.Close()) }()
	if unix.IoctlFileClone(int(dst.Fd()), int(src.Fd())) == nil {
		return nil
	}
	for extent, err := range Extents(src) {
		if err != nil {
			return err
		}
		_, srcErr := src.Seek(extent.Offset, io.SeekStart)
		_, dstErr := dst.Seek(extent.Offset, io.SeekStart)
		_, err = io.CopyN(dst, src, extent.Length)
		if err := errors.Join(srcErr, dstErr, err); err != nil {
			return err
		}
	}
	size, err := src.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	return dst.Truncate(size)
}

// WriteSparse writes a new file, with holes for the pages that are all zeros.
func WriteSparse(path string, content io.Reader) (err error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	const page = 4096
	var zeros [page]byte
	buffer := make([]byte, 256*page)
	for offset := int64(0); ; offset += int64(len(buffer)) {
		n, readErr := io.ReadFull(content, buffer)
		for start := 0; start < n; {
			end := start
			for end < n && !bytes.HasPrefix(buffer[end:n], zeros[:]) {
				end += page
			}
			if _, err := file.WriteAt(buffer[start:min(end, n)], offset+int64(start)); err != nil {
				return err
			}
			start = end + page
		}
		if errors.Is(readErr, io.EOF) || errors.Is(readErr, io.ErrUnexpectedEOF) {
			return file.Truncate(offset + int64(n))
		} else if readErr != nil {
			return readErr
		}
	}
}
