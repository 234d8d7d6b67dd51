package archive

import (
	"io/fs"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

func sharedInode(info fs.FileInfo) (inode, bool) {
	stat, ok := info.Sys().(*syscall.Stat_t)
	if !ok {
		return inode{}, false
	}
	return inode{stat.Dev, stat.Ino}, stat.Nlink > 1
}

// xattrRecords returns the extended attributes that can be read and that mean the same on any host.
func xattrRecords(path string) map[string]string {
	records := map[string]string{}
	names := sized(func(buffer []byte) (int, error) { return unix.Llistxattr(path, buffer) })
	for name := range strings.SplitSeq(names, "\x00") {
		if strings.HasPrefix(name, "user.") || name == "security.capability" {
			records["SCHILY.xattr."+name] = sized(func(buffer []byte) (int, error) { return unix.Lgetxattr(path, name, buffer) })
		}
	}
	return records
}

// sized asks get for the size of a value, and then for the value.
func sized(get func([]byte) (int, error)) string {
	size, err := get(nil)
	if err != nil || size == 0 {
		return ""
	}
	buffer := make([]byte, size)
	if size, err = get(buffer); err != nil {
		return ""
	}
	return string(buffer[:size])
}
