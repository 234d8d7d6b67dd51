package container

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func willNeed(pidfd uintptr, span unix.RemoteIovec) {
	_, _, _ = unix.Syscall6(unix.SYS_PROCESS_MADVISE, pidfd, uintptr(unsafe.Pointer(&span)), 1, unix.MADV_WILLNEED, 0, 0)
}
