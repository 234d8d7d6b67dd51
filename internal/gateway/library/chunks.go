package library

import (
	"errors"
	"io"
	"slices"
)

// chunkSize is the most data that one streamed message carries.
const chunkSize = 256 << 10

// chunkReader reads the data of a stream's messages.
type chunkReader struct {
	data []byte
	next func() ([]byte, error)
}

func (r *chunkReader) Read(p []byte) (n int, err error) {
	for len(r.data) == 0 {
		if r.data, err = r.next(); errors.Is(err, io.EOF) {
			return 0, io.EOF
		} else if err != nil {
			return 0, err
		}
	}
	n = copy(p, r.data)
	r.data = r.data[n:]
	return n, nil
}

// chunkWriter writes data as a stream's messages.
type chunkWriter func(data []byte) error

func (send chunkWriter) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, chunkSize) {
		// A receiver in this process may still hold the message when p is reused.
		if err := send(slices.Clone(chunk)); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}
