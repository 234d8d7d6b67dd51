//go:build !linux

package archive

import "io/fs"

func sharedInode(fs.FileInfo) (inode, bool) { return inode{}, false }

func xattrRecords(string) map[string]string { return nil }
