package vm

import (
	"context"
	"image"
	"sync"

	"github.com/dsec-sandbox/dsec/internal/backend"
	"github.com/dsec-sandbox/dsec/internal/backend/vm/qemu"
)

// desktop is a full VM, which implements backend.Screen too.
type desktop struct {
	*sandbox
	using sync.Mutex // keeps one call's keys together, and the screen's file to one reader
}

func (d *desktop) Screenshot(ctx context.Context) (image.Image, error) {
	d.using.Lock()
	defer d.using.Unlock()
	return qemu.Screenshot(ctx, d.dir)
}

func (d *desktop) Input(ctx context.Context, actions []backend.Action) error {
	d.using.Lock()
	defer d.using.Unlock()
	return qemu.Input(ctx, d.dir, actions)
}
