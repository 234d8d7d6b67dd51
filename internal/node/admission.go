package node

import (
	"cmp"
	"context"

	"github.com/dsec-sandbox/dsec/internal/backend"
	"github.com/dsec-sandbox/dsec/internal/density"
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

// admission decides whether the node takes another sandbox.
type admission struct {
	gauge *density.Gauge
	gate  *density.Gate
	meter Meter
}

func newAdmission(config Config) *admission {
	gauge := &density.Gauge{Dir: config.Dir, DiskFloor: config.DiskFloor}
	gauge.Confined, _ = config.Backends[defaultBackend].(backend.Confined) // virtual machines share its cgroups
	queueLimit := cmp.Or(config.QueueLimit, density.DefaultQueueLimit)
	return &admission{gauge: gauge, gate: density.NewGate(config.MaxSandboxes, queueLimit, gauge.Read), meter: config.Meter}
}

func (a *admission) admit(ctx context.Context, record *journalpb.Record) (*density.Ticket, error) {
	spec := record.GetSandbox().GetSpec()
	request := density.Request{
		Job:         record.GetSandbox().GetProject() + " " + spec.GetJob(),
		MemoryBytes: int64(spec.GetMemoryMb()) << 20, Machine: spec.GetBackend() != defaultBackend,
	}
	if record.GetOwner().GetGrading() {
		request.Job, request.Reserve = "graders", graderReserve
	}
	place, err := a.gate.Enter(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := a.charge(ctx, record); err != nil {
		place.Release()
		return nil, err
	}
	return place, nil
}

// adopt counts a sandbox that already runs, even if it would not be admitted now.
func (a *admission) adopt(ctx context.Context, record *journalpb.Record) *density.Ticket {
	_ = a.charge(ctx, record)
	return a.gate.Adopt()
}

func (a *admission) charge(ctx context.Context, record *journalpb.Record) error {
	// A grader is not charged, or a job that fills its quota could never be scored.
	if a.meter == nil || record.GetOwner().GetGrading() {
		return nil
	}
	info := record.GetSandbox()
	return a.meter.Charge(ctx, info.GetId(), info.GetProject(), record.GetKey(), info.GetSpec().GetCpus(), int64(info.GetSpec().GetMemoryMb()))
}

func (a *admission) release(id string, place *density.Ticket) {
	place.Release()
	if a.meter != nil {
		a.meter.Release(id)
	}
}

func (a *admission) load() float64 { return a.gate.Load() }
