package stack

import (
	"context"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"

	"github.com/dsec-sandbox/dsec/internal/layer"
	"github.com/dsec-sandbox/dsec/internal/layer/convert"
	"github.com/dsec-sandbox/dsec/internal/layer/erofs"
	"github.com/dsec-sandbox/dsec/internal/store"
)

// Source is where layers are read from and published to.
type Source interface {
	// Open returns a layer's image, which can be read until ctx ends or release is called.
	Open(ctx context.Context, d digest.Digest) (image io.ReaderAt, release func(), err error)
	// Publish stores a layer, which is then safe from collection for layer.LeaseTTL.
	Publish(ctx context.Context, img *erofs.Image) (digest.Digest, error)
}

// FromStore returns a Source that keeps nothing on the local disk.
func FromStore(s store.Store) Source { return storeSource{s} }

type storeSource struct{ store store.Store }

func (s storeSource) Open(ctx context.Context, d digest.Digest) (io.ReaderAt, func(), error) {
	r, err := layer.Open(ctx, s.store, d)
	if err != nil {
		return nil, nil, err
	}
	return r.At(ctx), func() {}, nil
}

func (s storeSource) Publish(ctx context.Context, img *erofs.Image) (digest.Digest, error) {
	return layer.Publish(ctx, s.store, convert.Publishable(img))
}

// Opened is a set of open layers. It has one Reader for each digest, as Compare needs.
type Opened struct {
	source   Source
	readers  map[digest.Digest]*erofs.Reader
	releases []func()
}

// NewOpened returns an empty set, which must be closed.
func NewOpened(source Source) *Opened {
	return &Opened{source: source, readers: map[digest.Digest]*erofs.Reader{}}
}

// Readers returns the layers' Readers in the same order, and opens those that are new to the set.
func (o *Opened) Readers(ctx context.Context, digests ...digest.Digest) ([]*erofs.Reader, error) {
	readers := make([]*erofs.Reader, len(digests))
	for i, d := range digests {
		if o.readers[d] == nil {
			image, release, err := o.source.Open(ctx, d)
			if err != nil {
				return nil, err
			}
			o.releases = append(o.releases, release)
			if o.readers[d], err = erofs.NewReader(image); err != nil {
				return nil, fmt.Errorf("layer %s: %w", d, err)
			}
		}
		readers[i] = o.readers[d]
	}
	return readers, nil
}

// Close releases the layers.
func (o *Opened) Close() {
	for _, release := range o.releases {
		release()
	}
}
