package dsec

import (
	"context"
	"iter"

	dsecv1 "github.com/dsec-sandbox/dsec/api/dsec/v1"
)

type (
	// Entry is one item of a sandbox's trajectory.
	Entry = dsecv1.Entry
	// Event is something that a sandbox tried or ran into.
	Event = dsecv1.Event
)

// Events lists what the sandbox tried or ran into, such as refused connections and limits.
func (s *Sandbox) Events(ctx context.Context) ([]*Event, error) {
	res, err := call(ctx, s.client, api.Events, &dsecv1.EventsRequest{SandboxId: s.ID})
	return res.GetEvents(), err
}

// TrajectoryOptions selects a part of a trajectory.
type TrajectoryOptions struct {
	// After skips the entries up to this seq.
	After int64
	// Follow waits for new entries until the sandbox ends.
	Follow bool
}

// Trajectory yields the sandbox's log in order, also after the sandbox has ended.
func (s *Sandbox) Trajectory(ctx context.Context, options TrajectoryOptions) iter.Seq2[*Entry, error] {
	return sequence(func(emit func(*Entry) error) error {
		req := &dsecv1.TrajectoryRequest{SandboxId: s.ID, After: options.After, Follow: options.Follow}
		return follow(ctx, s.client, api.Trajectory, req, func(res *dsecv1.TrajectoryResponse) error {
			if res.GetEntry() == nil {
				return nil
			}
			req.After = res.GetEntry().GetSeq()
			return emit(res.GetEntry())
		})
	})
}
