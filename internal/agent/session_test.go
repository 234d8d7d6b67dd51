package agent

import (
	"errors"
	"io"
	"testing"

	"github.com/dsec-sandbox/dsec/internal/agent/client"
	"github.com/dsec-sandbox/dsec/internal/agent/wire"
)

// A serial port stays open while one node dies in the middle of a frame, with replies unread.
func TestNewNodeTakesOverAStream(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	call := func(id uint32, op wire.Op, m wire.Message) wire.Frame {
		return wire.Frame{Kind: wire.KindCall, Call: id, Body: wire.Encode([]byte{byte(op)}, m)}
	}
	old := wire.Frame{Kind: wire.KindHello, Body: wire.Encode(nil, &wire.Hello{Version: wire.Version})}.Append(nil)
	old = call(1, wire.OpExec, &wire.Command{ID: "old", Script: "head -c 1M /dev/zero"}).Append(old)
	torn := call(2, wire.OpExec, &wire.Command{ID: "torn", Stdin: []byte("\xf7\xf7")}).Append(nil)
	for cut := range torn {
		port, err := f.stream()
		f.must(err)
		_, err = port.Write(append(old[:len(old):len(old)], torn[:cut]...))
		f.must(err)
		_, err = io.ReadFull(port, make([]byte, 1000)) // The old node read a part of its result.
		f.must(err)

		next := client.NewConnected(port, nil)
		held, err := next.Held(f.ctx)
		if f.must(err); len(held.Processes) != 1 || held.Processes[0].ID != "old" {
			t.Fatalf("cut at %d: held = %+v", cut, held)
		}
		f.must(next.Close())
	}
}

func TestBackendsOwnCall(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ended := make(chan error, 1)
	f.server.Handle(wire.OpBackend, func(c *Call) (wire.Message, error) {
		_, err := io.Copy(c, c)
		ended <- err
		return nil, err
	})
	call, err := f.Open(f.ctx, wire.OpBackend, nil)
	f.must(err)
	const size = 20 * wire.Window * wire.MaxData
	go func() { _, _ = call.Write(make([]byte, size)) }()
	_, err = io.CopyN(io.Discard, call, size)
	f.must(err)
	f.must(call.Close())
	if err := <-ended; !errors.Is(err, errCanceled) {
		t.Errorf("the handler ended with %v", err)
	}
}
