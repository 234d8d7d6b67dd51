package vm

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dsec-sandbox/dsec/internal/agent/client"
	"github.com/dsec-sandbox/dsec/internal/agent/wire"
	"github.com/dsec-sandbox/dsec/internal/backend/vm/control"
)

// lingerLimit is how long a closed connection waits for the guest's end to finish.
const lingerLimit = 30 * time.Second

// guestAddr is an address as a guest gave it.
type guestAddr string

func (a guestAddr) Network() string { return "guest" }
func (a guestAddr) String() string  { return string(a) }

// lifetime gives a socket deadlines. One that passes is the end of the socket.
type lifetime struct {
	ctx context.Context
	end context.CancelFunc

	mu     sync.Mutex     // guards timers
	timers [2]*time.Timer // of reading and of writing
}

func newLifetime(parent context.Context) *lifetime {
	l := new(lifetime)
	l.ctx, l.end = context.WithCancel(parent)
	return l
}

func (l *lifetime) SetDeadline(t time.Time) error      { return l.set(t, 0, 1) }
func (l *lifetime) SetReadDeadline(t time.Time) error  { return l.set(t, 0) }
func (l *lifetime) SetWriteDeadline(t time.Time) error { return l.set(t, 1) }

func (l *lifetime) set(t time.Time, directions ...int) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, i := range directions {
		if l.timers[i] != nil {
			l.timers[i].Stop()
		}
		if !t.IsZero() {
			l.timers[i] = time.AfterFunc(time.Until(t), l.end)
		}
	}
	return nil
}

// conn is a TCP connection in a guest, carried by one call. It keeps half-closes and resets.
type conn struct {
	*lifetime
	*io.PipeReader
	call      *client.Call
	endpoints control.Endpoints
	reset     atomic.Bool
}

// openConn returns once the guest has a connection. ctx bounds only that wait.
func (s *sandbox) openConn(ctx context.Context, op wire.Op, request any) (_ net.Conn, err error) {
	c := &conn{lifetime: newLifetime(s.held)}
	defer context.AfterFunc(ctx, c.end)()
	if c.call, err = s.channel.Open(c.ctx, op, control.Encode(request)); err == nil {
		context.AfterFunc(c.ctx, func() { _ = c.call.Close() })
		err = control.Decode(c.call.Receive, &c.endpoints)
	}
	if err != nil {
		c.end()
		return nil, err
	}
	var received *io.PipeWriter
	c.PipeReader, received = io.Pipe()
	context.AfterFunc(c.ctx, func() { received.CloseWithError(net.ErrClosed) })
	go c.receive(received)
	return c, nil
}

func (c *conn) receive(received *io.PipeWriter) {
	defer c.end()
	for {
		var chunk control.Chunk
		if c.call.Receive(&chunk) != nil {
			return
		}
		if len(chunk) == 0 {
			_ = received.Close()
			_ = c.call.Reply(nil) // which comes when the other direction has ended too
			return
		}
		if _, err := received.Write(chunk); err != nil {
			return
		}
	}
}

func (c *conn) Write(data []byte) (int, error) { return c.call.Write(data) }
func (c *conn) CloseWrite() error              { return c.call.CloseWrite() }
func (c *conn) LocalAddr() net.Addr            { return guestAddr(c.endpoints.Local) }
func (c *conn) RemoteAddr() net.Addr           { return guestAddr(c.endpoints.Remote) }

// SetLinger with 0 makes Close a reset, as it does for TCP.
func (c *conn) SetLinger(seconds int) error {
	c.reset.Store(seconds == 0)
	return nil
}

func (c *conn) Close() error {
	if c.reset.Load() {
		c.end()
	} else if c.ctx.Err() == nil {
		_ = c.CloseWrite()
		timer := time.AfterFunc(lingerLimit, c.end)
		context.AfterFunc(c.ctx, func() { timer.Stop() })
	}
	return c.PipeReader.Close()
}
