package wire

import (
	"encoding/binary"
	"errors"
)

// Message is a request or a reply. Its fields travel in order, with no names. A decoder takes
// missing fields at the end as zero and ignores extra ones, so messages may grow only at the end.
type Message interface {
	// Fields passes each field to c, which either encodes or decodes it.
	Fields(c *Codec)
}

// Codec encodes or decodes the fields of a Message.
type Codec struct {
	buf      []byte
	decoding bool
	bad      bool
}

// maxList bounds a list's length, since its elements take more room decoded than encoded.
const maxList = 1 << 17

// ErrMalformed reports bytes that are not a message.
var ErrMalformed = errors.New("malformed message")

// Encode adds m's encoding to dst. A nil m adds nothing.
func Encode(dst []byte, m Message) []byte {
	c := Codec{buf: dst}
	if m != nil {
		m.Fields(&c)
	}
	return c.buf
}

// Decode fills in m, which must be zero, from src. Byte slices in m then point into src.
func Decode(src []byte, m Message) error {
	c := Codec{buf: src, decoding: true}
	if m != nil {
		m.Fields(&c)
	}
	if c.bad {
		return ErrMalformed
	}
	return nil
}

func (c *Codec) fail() { c.buf, c.bad = nil, true }

// Int passes an integer field, which may not be negative.
func Int[T ~int | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64](c *Codec, v *T) {
	if !c.decoding {
		c.buf = binary.AppendUvarint(c.buf, uint64(*v))
		return
	}
	if len(c.buf) == 0 {
		return
	}
	u, n := binary.Uvarint(c.buf)
	if n <= 0 || T(u) < 0 || uint64(T(u)) != u {
		c.fail()
		return
	}
	*v, c.buf = T(u), c.buf[n:]
}

// Bool passes a boolean field.
func (c *Codec) Bool(v *bool) {
	var n uint8
	if *v {
		n = 1
	}
	if Int(c, &n); c.decoding {
		*v = n != 0
	}
}

// Bytes passes a byte-slice field.
func (c *Codec) Bytes(v *[]byte) {
	n := len(*v)
	Int(c, &n)
	switch {
	case !c.decoding:
		c.buf = append(c.buf, *v...)
	case n > len(c.buf):
		c.fail()
	case n > 0:
		*v, c.buf = c.buf[:n:n], c.buf[n:]
	}
}

// String passes a string field.
func (c *Codec) String(v *string) {
	if !c.decoding {
		c.buf = append(binary.AppendUvarint(c.buf, uint64(len(*v))), *v...)
		return
	}
	var b []byte
	c.Bytes(&b)
	*v = string(b)
}

// Nested passes a message inside another. It is framed, so that each can grow.
func (c *Codec) Nested(m Message) {
	var b []byte
	if !c.decoding {
		b = Encode(nil, m)
	}
	if c.Bytes(&b); c.decoding && Decode(b, m) != nil {
		c.fail()
	}
}

// List passes a slice field, whose elements go through each.
func List[T any](c *Codec, v *[]T, each func(*T)) {
	n := len(*v)
	if Int(c, &n); c.decoding && n > 0 {
		if n > len(c.buf) || n > maxList {
			c.fail()
			return
		}
		*v = make([]T, n)
	}
	for i := range *v {
		each(&(*v)[i])
	}
}
