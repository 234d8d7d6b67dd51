package vmm

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Listen returns a listening socket for a monitor to inherit. Clients can connect at once, and find
// the connection closed if the monitor dies.
func Listen(path string) (file *os.File, err error) {
	_ = os.Remove(path)
	err = withShortPath(path, func(short string) error {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: short})
		if err != nil {
			return err
		}
		defer listener.Close()
		listener.SetUnlinkOnClose(false)
		file, err = listener.File()
		return err
	})
	return file, err
}

// Dial connects to a monitor's socket.
func Dial(ctx context.Context, path string) (conn *net.UnixConn, err error) {
	err = withShortPath(path, func(short string) error {
		c, err := new(net.Dialer).DialContext(ctx, "unix", short)
		conn, _ = c.(*net.UnixConn)
		return err
	})
	return conn, err
}

// withShortPath gets round the limit of 107 bytes on a socket's address. It follows no link at the
// end of path, since a monitor may own that folder.
func withShortPath(path string, use func(short string) error) error {
	held, rest := path, ""
	fd, err := unix.Open(held, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == unix.ENOENT {
		held, rest = filepath.Dir(path), "/"+filepath.Base(path)
		fd, err = unix.Open(held, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err == nil {
		defer unix.Close(fd)
		err = use(fmt.Sprintf("/proc/self/fd/%d%s", fd, rest))
	}
	if err != nil {
		return fmt.Errorf("socket %s: %w", path, err)
	}
	return nil
}
