// Package wire is the protocol between a node and a sandbox's agent.
//
// A byte stream carries frames. The node opens with Hello, then makes any number of calls at
// once. A call starts with a Call frame, may carry Data both ways, and ends with the agent's Reply
// or Error, or with the node's Cancel.
//
// A guest's serial port never closes, so a node that dies can leave half a frame in it. Each
// frame therefore starts with a mark that occurs nowhere else, and a reader that meets the mark
// drops what came before. A new Hello ends the calls of the one before.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
)

// Version is the protocol's version. It changes only when old peers would misunderstand: adding
// an operation, or a field at the end of a message, keeps it.
const Version = 1

const (
	// MaxFrame bounds a frame's body. It has room for the largest Command and Result.
	MaxFrame = 48 << 20
	// MaxData bounds the body of a Data frame.
	MaxData = 128 << 10
	// Window is how many Data frames of one call may await their Ack, in each direction.
	Window = 4
)

// Kind says what a frame is for.
type Kind byte

// The kinds of frame.
const (
	KindHello  Kind = iota + 1 // a Hello, which the agent answers with its own
	KindCall                   // an Op's byte, then its request
	KindData                   // a piece of a call's stream
	KindAck                    // one Data frame was consumed
	KindEnd                    // the node has no more Data for the call
	KindCancel                 // the node has given up on the call
	KindReply                  // the call succeeded
	KindError                  // the call failed; the body is a Failure
)

// Frame is one unit of the stream.
type Frame struct {
	Kind Kind
	Call uint32
	Body []byte
}

// The escape byte is one that UTF-8 never uses, so text passes unchanged.
const (
	escape     = 0xf7
	literal    = 0 // after escape: the escape byte itself
	mark       = 1 // after escape: a frame starts
	headerSize = 9 // kind, call, length of the body
)

// ErrFrameTooLarge reports a frame whose body is over MaxFrame.
var ErrFrameTooLarge = errors.New("frame is over the size limit")

// Append adds the frame's encoding to dst.
func (f Frame) Append(dst []byte) []byte {
	var header [headerSize]byte
	header[0] = byte(f.Kind)
	binary.BigEndian.PutUint32(header[1:], f.Call)
	binary.BigEndian.PutUint32(header[5:], uint32(len(f.Body)))
	if need := len(dst) + 2*headerSize + len(f.Body) + len(f.Body)/128; need > cap(dst) {
		dst = append(make([]byte, 0, need), dst...)
	}
	dst = append(dst, escape, mark)
	return appendEscaped(appendEscaped(dst, header[:]), f.Body)
}

func appendEscaped(dst, src []byte) []byte {
	for {
		i := bytes.IndexByte(src, escape)
		if i < 0 {
			return append(dst, src...)
		}
		dst = append(append(dst, src[:i+1]...), literal)
		src = src[i+1:]
	}
}

// Reader finds the frames in a stream.
type Reader struct {
	src     io.Reader
	idle    [512]byte // all the buffer that a quiet connection holds
	bulk    []byte    // the buffer while large frames arrive
	unread  []byte
	escaped bool // the last byte was an escape
}

// NewReader returns a Reader of src.
func NewReader(src io.Reader) *Reader { return &Reader{src: src} }

// Next returns the next whole frame. The body is the caller's to keep. Memory grows with the
// bytes that arrive, not with the length that a header claims.
func (r *Reader) Next() (Frame, error) {
	var frame []byte // nil until a mark is seen
	want, sized := headerSize, false
	for {
		if len(frame) == want && !sized {
			size := binary.BigEndian.Uint32(frame[5:])
			if size > MaxFrame {
				return Frame{}, ErrFrameTooLarge
			}
			want, sized = headerSize+int(size), true
			frame = append(make([]byte, 0, min(want, headerSize+MaxData)), frame...)
		}
		if len(frame) == want {
			if len(r.unread) == 0 {
				r.unread, r.bulk = nil, nil
			}
			return Frame{Kind(frame[0]), binary.BigEndian.Uint32(frame[1:]), frame[headerSize:]}, nil
		}
		if len(r.unread) == 0 {
			if err := r.fill(want - len(frame)); err != nil {
				return Frame{}, err
			}
			continue
		}
		if r.escaped {
			code := r.unread[0]
			r.unread, r.escaped = r.unread[1:], code == escape
			switch {
			case code == mark:
				frame, want, sized = make([]byte, 0, headerSize), headerSize, false
			case code == literal && frame != nil:
				frame = append(frame, escape)
			default:
				frame, want, sized = nil, headerSize, false
			}
			continue
		}
		plain := r.unread
		if frame != nil {
			plain = plain[:min(len(plain), want-len(frame))]
		}
		used := len(plain)
		if i := bytes.IndexByte(plain, escape); i >= 0 {
			plain, used, r.escaped = plain[:i], i+1, true
		}
		if frame != nil {
			frame = append(frame, plain...)
		}
		r.unread = r.unread[used:]
	}
}

func (r *Reader) fill(missing int) error {
	buf := r.idle[:]
	if missing > len(buf) {
		if size := min(missing, 32<<10); len(r.bulk) < size {
			r.bulk = make([]byte, size)
		}
		buf = r.bulk
	}
	n, err := r.src.Read(buf)
	r.unread = buf[:n]
	if n > 0 {
		return nil
	}
	return err
}
