package spawner

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// reapAutomatically has the kernel reap this process's children. The node watches them by pidfd.
func reapAutomatically() error {
	const noChildWait = 2 // SA_NOCLDWAIT
	action := struct{ handler, flags, restorer, mask uint64 }{flags: noChildWait}
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGCHLD), uintptr(unsafe.Pointer(&action)),
		0, unsafe.Sizeof(action.mask), 0, 0)
	if errno != 0 {
		return os.NewSyscallError("rt_sigaction", errno)
	}
	return nil
}
