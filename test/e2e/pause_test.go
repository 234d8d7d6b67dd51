package e2e

import (
	"testing"
	"time"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestPauseStopsProcessesAndTimers(t *testing.T) {
	t.Parallel()
	const limit = 3 * time.Second
	s, ctx := harness.Shared(t), t.Context()
	box := s.Create(t, dsec.Spec{IdleTimeout: limit, Job: t.Name()})
	bystander := s.Create(t, dsec.Spec{})
	// It prints the longest time that it went without running.
	process := got(box.Start(ctx, dsec.Command{Timeout: limit, Script: `longest=0
		until [ -e /go ]; do
			before=$SECONDS; : >/started; sleep 0.02
			if ((SECONDS - before > longest)); then longest=$((SECONDS - before)); fi
		done
		((longest >= 3)) && echo stopped`}))(t)
	awaitFile(t, box, "/started")

	if n := got(s.Client.Job(t.Name()).Pause(ctx))(t); n != 1 {
		t.Fatalf("paused %d sandboxes", n)
	}
	time.Sleep(limit + time.Second)
	inState(t, s.Client, box.ID, "paused")
	inState(t, s.Client, bystander.ID, "running")

	succeeds(t, box.Write(ctx, "/go", nil))
	inState(t, s.Client, box.ID, "running")
	if result := got(process.Wait(ctx))(t); result.Text() != "stopped\n" || result.Duration >= limit {
		t.Errorf("the result is %+v", result)
	}
	awaitEnd(t, s.Client, box.ID, "idle timeout")
}

func TestAbandonedPausedJobExpires(t *testing.T) {
	t.Parallel()
	s, ctx := harness.Start(t, harness.Options{Args: []string{"--paused-limit", "2s"}}), t.Context()
	boxes := got(s.Client.CreateMany(ctx, 2, dsec.Spec{Job: "abandoned"}))(t)
	got(s.Client.Job("abandoned").Pause(ctx))(t)
	succeeds(t, boxes[1].Resume(ctx))
	awaitEnd(t, s.Client, boxes[0].ID, "paused for 2s")
	prints(t, boxes[1], "echo alive", "alive\n")
}
