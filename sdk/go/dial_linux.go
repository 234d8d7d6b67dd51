package dsec

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// deadAfter matches the time that the keep-alive probes take to give up.
const deadAfter = 25 * time.Second

// limitUnanswered makes a connection fail once what it sent has gone unanswered for deadAfter.
// Keep-alive probes wait while data is on its way, and Linux would resend that for 15 minutes.
func limitUnanswered(_, _ string, conn syscall.RawConn) error {
	return conn.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(deadAfter.Milliseconds())) // some emulated kernels lack it
	})
}
