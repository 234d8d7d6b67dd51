// Package corpus makes layers of distinct, incompressible files for benchmarks and tests.
package corpus

import (
	"archive/tar"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"fmt"
	"io"
	"strings"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

// Files is a folder /data of files of one size. Its content follows from its fields.
type Files struct {
	Seed  uint64
	Count int
	Size  int
}

// Bytes is the size of all the files.
func (f Files) Bytes() int64 { return int64(f.Count) * int64(f.Size) }

// Path is where file i is in a sandbox.
func (f Files) Path(i int) string { return fmt.Sprintf("/data/%05d", i) }

// Content returns file i.
func (f Files) Content(i int) []byte {
	var key, counter [aes.BlockSize]byte
	binary.BigEndian.PutUint64(key[:], f.Seed)
	binary.BigEndian.PutUint64(counter[:], uint64(i))
	block, _ := aes.NewCipher(key[:]) // The key's length is right.
	data := make([]byte, f.Size)
	cipher.NewCTR(block, counter[:]).XORKeyStream(data, data)
	return data
}

// WriteTar writes the files as an archive.
func (f Files) WriteTar(w io.Writer) error {
	archive := tar.NewWriter(w)
	for i := range f.Count {
		if err := archive.WriteHeader(&tar.Header{Name: f.Path(i)[1:], Mode: 0o644, Size: int64(f.Size)}); err != nil {
			return err
		}
		if _, err := archive.Write(f.Content(i)); err != nil {
			return err
		}
	}
	return archive.Close()
}

// Import makes a layer of the files.
func (f Files) Import(ctx context.Context, client *dsec.Client, name string) (*dsec.Image, error) {
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(f.WriteTar(w)) }()
	return client.ImportFrom(ctx, "layer", name, r, dsec.ImportOptions{})
}

// Read reads some of the files in a sandbox, one after another, and checks that all bytes came.
func (f Files) Read(ctx context.Context, box *dsec.Sandbox, which []int) error {
	paths := make([]string, len(which))
	for n, i := range which {
		paths[n] = f.Path(i)
	}
	r, err := box.Exec(ctx, dsec.Script("cat "+strings.Join(paths, " ")+" | wc -c"))
	if err == nil && string(r.Stdout) != fmt.Sprintln(len(which)*f.Size) {
		return fmt.Errorf("read %q bytes of %d: %s", r.Stdout, len(which)*f.Size, r.Stderr)
	}
	return err
}
