package assets

import (
	"fmt"
	"io/fs"
)

// Archive builds an initramfs, in cpio's "newc" format. The kernel unpacks several in a row.
type Archive struct {
	data    []byte
	entries int
}

// Add adds a folder or a regular file, owned by root.
func (a *Archive) Add(name string, mode fs.FileMode, content []byte) {
	bits := 0o100000 | uint32(mode.Perm())
	if mode.IsDir() {
		bits = 0o040000 | uint32(mode.Perm())
	}
	a.entries++
	a.data = fmt.Appendf(a.data, "070701%08x%08x%016x%08x%08x%08x%032x%08x%08x%s\x00",
		a.entries, bits, 0, 1, 0, len(content), 0, len(name)+1, 0, name)
	a.data = append(pad(a.data), content...)
	a.data = pad(a.data)
}

// Bytes ends the archive and returns it.
func (a *Archive) Bytes() []byte {
	a.Add("TRAILER!!!", 0, nil)
	return a.data
}

func pad(data []byte) []byte { return append(data, make([]byte, -len(data)&3)...) }
