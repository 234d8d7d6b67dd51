package agent

import (
	"syscall"
	"unsafe"
)

// os/signal costs two threads, and a blocking wait4 one. Instead, a few instructions of assembly
// handle SIGCHLD by writing to an eventfd, which the runtime's poller watches.

// childEventFD is the eventfd that the handler writes to.
var childEventFD int64 //nolint:unused // the assembly reads it

// childHandler returns the handler's address.
func childHandler() uintptr

// sigaction is the kernel's structure on amd64 and arm64.
type sigaction struct {
	handler, flags, restorer uintptr
	mask                     uint64
}

func rtSigaction(sig syscall.Signal, set, old *sigaction) error {
	_, _, errno := syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(sig),
		uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(old)), 8, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func takeOverSignals(eventFD int) error {
	// SIGURG's action is always the runtime's, with the flags and the restorer that a handler needs.
	var action sigaction
	if err := rtSigaction(syscall.SIGURG, nil, &action); err != nil {
		return err
	}
	if syscall.Getpid() == 1 {
		// The kernel drops signals to PID 1 that have the default action. The runtime's handlers
		// would let `kill 1` end the agent. SIGURG is the runtime's own, and is harmless.
		for sig := syscall.Signal(1); sig <= 64; sig++ {
			if sig != syscall.SIGURG {
				_ = rtSigaction(sig, &sigaction{}, nil) // SIGKILL and SIGSTOP refuse
			}
		}
	}
	childEventFD = int64(eventFD)
	action.handler = childHandler()
	return rtSigaction(syscall.SIGCHLD, &action, nil)
}
