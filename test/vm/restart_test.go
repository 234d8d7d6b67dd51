package vm

import (
	"slices"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestRestartedNodeAdoptsItsGuests(t *testing.T) {
	s, ctx := harness.Start(t, harness.Options{Args: emulated(t)}), t.Context()
	granted := with(micro, func(s *dsec.Spec) { s.Network = []string{"web"} })
	running, paused := s.Create(t, granted), s.Create(t, granted)
	var waiters []*dsec.Process
	for _, box := range []*dsec.Sandbox{running, paused} {
		harness.Run(t, box, "mkfifo /go")
		p, err := box.Start(ctx, dsec.Script("echo began; cat /go; "+fetch))
		must(t, err)
		waiters = append(waiters, p)
	}
	must(t, paused.Pause(ctx))

	s.Restart(t)

	for i, box := range []*dsec.Sandbox{running, paused} {
		harness.Run(t, box, "echo went >/go")
		r, err := waiters[i].Wait(ctx)
		if must(t, err); r.Text() != "began\nwent\nhello" {
			t.Errorf("the command that spanned the restart printed %q", r.Text())
		}
	}
	var kinds []string
	for entry, err := range paused.Trajectory(ctx, dsec.TrajectoryOptions{}) {
		must(t, err)
		if state := entry.GetState(); state != nil {
			kinds = append(kinds, state.GetState())
		} else if entry.GetResult() != nil {
			kinds = append(kinds, "result")
		}
	}
	if want := []string{"result", "paused", "running", "result", "result"}; !slices.Equal(kinds, want) {
		t.Errorf("the log has %q, want %q", kinds, want)
	}
}
