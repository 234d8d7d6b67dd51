package node

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/dsec-sandbox/dsec/internal/fault"
	"github.com/dsec-sandbox/dsec/internal/trajectory/journalpb"
)

// Meter counts sandboxes against their projects' quotas.
type Meter interface {
	// Charge is called before a sandbox is made, and when one is adopted. An error refuses a new one.
	// key is the create's key, or "".
	Charge(ctx context.Context, id, project, key string, cpus float64, memoryMB int64) error
	// Release is called once a charged sandbox is destroyed or lost.
	Release(id string)
}

// errFull marks a refusal after which another node may be tried.
var errFull = errors.New("the node is full")

// admission decides whether the node takes another sandbox.
type admission struct {
	limit int
	meter Meter
	count atomic.Int64
}

func (a *admission) admit(ctx context.Context, record *journalpb.Record) error {
	limit := int64(a.limit)
	if record.GetOwner().GetGrading() {
		limit += graderReserve
	}
	if a.count.Add(1) > limit {
		a.count.Add(-1)
		return fault.Unavailable.Errorf("%w: it holds its limit of %d sandboxes (--max-sandboxes)", errFull, a.limit)
	}
	if err := a.charge(ctx, record); err != nil {
		a.count.Add(-1)
		return err
	}
	return nil
}

// adopt counts a sandbox that already runs, even if it would not be admitted now.
func (a *admission) adopt(ctx context.Context, record *journalpb.Record) {
	a.count.Add(1)
	_ = a.charge(ctx, record)
}

func (a *admission) charge(ctx context.Context, record *journalpb.Record) error {
	// A grader is not charged, or a job that fills its quota could never be scored.
	if a.meter == nil || record.GetOwner().GetGrading() {
		return nil
	}
	info := record.GetSandbox()
	return a.meter.Charge(ctx, info.GetId(), info.GetProject(), record.GetKey(), info.GetSpec().GetCpus(), int64(info.GetSpec().GetMemoryMb()))
}

func (a *admission) release(id string) {
	a.count.Add(-1)
	if a.meter != nil {
		a.meter.Release(id)
	}
}

func (a *admission) load() float64 { return min(1, float64(a.count.Load())/float64(a.limit)) }
