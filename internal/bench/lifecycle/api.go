package lifecycle

import (
	"context"
	"errors"

	"github.com/dsec-sandbox/dsec/internal/bench"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

// The limits of every side's containers.
const cpus, memoryMB, maxProcs = 1, 1024, 512

const heldJob = "held"

// api is dsec's side.
type api struct{ client *dsec.Client }

func (a api) create(ctx context.Context, job string) (*dsec.Sandbox, error) {
	return a.client.Create(ctx, dsec.Spec{Image: "base", CPUs: cpus, MemoryMB: memoryMB, MaxProcs: maxProcs, Job: job})
}

func runTrue(ctx context.Context, box *dsec.Sandbox) error {
	return bench.Succeeded(box.Exec(ctx, dsec.Argv("/bin/true")))
}

func (a api) once(ctx context.Context) error {
	box, err := a.create(ctx, "")
	if err != nil {
		return err
	}
	return errors.Join(runTrue(ctx, box), box.Destroy(ctx))
}

func (a api) hold(ctx context.Context) (func(context.Context) error, error) {
	box, err := a.create(ctx, heldJob)
	return func(ctx context.Context) error { return runTrue(ctx, box) }, err
}
