package crowd

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/dsec-sandbox/dsec/internal/bench"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

// The shape of the workload. Its minutes of thinking are shortened to seconds, which only raises the load.
const (
	jobGap      = 2 * time.Second
	medianThink = 3 * time.Second
	maxThink    = 3 * medianThink
	spikeShare  = 0.05
	// spike keeps a core busy for 50 ms, with 20 MB in hand.
	spike = `python3 -IS -c 'import time
held = b"x" * 20_000_000
while time.process_time() < 0.05: pass'; `
)

// ledger is what the rollouts of a replay have met.
type ledger struct {
	mu            sync.Mutex // guards the rest
	alive, peak   int
	faults, wrong int
	failure       error
	quietSteps    bench.Samples
}

func (l *ledger) note(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	l.peak = max(l.peak, l.alive)
}

func (r *run) replay(ctx context.Context) error {
	r.env.Sayf("replaying %d rollouts", r.Rollouts)
	var l ledger
	began := time.Now()
	err := bench.Parallel(ctx, r.Rollouts, r.Rollouts, func(ctx context.Context, i int) error {
		// Each job is half the size of the one before, and asks for all its sandboxes at once.
		job := min(int(-math.Log2(1-float64(i)/float64(r.Rollouts))), 3)
		err := bench.Sleep(ctx, time.Duration(job)*jobGap)
		if err == nil {
			err = r.rollout(ctx, fmt.Sprint("job-", job), rand.New(rand.NewPCG(r.Seed, uint64(i))), &l)
		}
		switch {
		case errors.Is(err, dsec.ErrPlatform):
			l.note(func() { l.faults, l.failure = l.faults+1, err })
		case errors.Is(err, errWrong):
			l.note(func() { l.wrong, l.failure = l.wrong+1, err })
		default:
			return err
		}
		return nil
	})
	r.report.Add("replay: most sandboxes at once", float64(l.peak), "")
	r.report.Add("replay: time", time.Since(began).Seconds(), "s")
	r.report.Add("replay: a step without a spike", l.quietSteps.Median(), "ms")
	r.report.Add("replay: a step without a spike, p99", l.quietSteps.Percentile(99), "ms")
	r.report.AtMost("replay: platform faults", float64(l.faults), "", 0)
	r.report.AtMost("replay: wrong results", float64(l.wrong), "", 0)
	r.report.Notef("The replay has %d rollouts of %d steps in four bursts, with a median of %v between steps; %.0f%% of steps are CPU spikes.",
		r.Rollouts, r.Steps, medianThink, 100*spikeShare)
	if l.failure != nil {
		r.report.Notef("One of its failures: %v", l.failure)
	}
	return err
}

func (r *run) rollout(ctx context.Context, job string, random *rand.Rand, l *ledger) (err error) {
	m, err := r.join(ctx, job)
	if err != nil {
		return err
	}
	l.note(func() { l.alive++ })
	defer func() {
		l.note(func() { l.alive-- })
		err = errors.Join(err, m.Destroy(ctx))
	}()
	for step := 1; step <= r.Steps; step++ {
		think := time.Duration(float64(medianThink) * math.Exp(0.6*random.NormFloat64()))
		if err := bench.Sleep(ctx, min(think, maxThink)); err != nil {
			return err
		}
		script, spiking := "echo step >>/steps; wc -l </steps", random.Float64() < spikeShare
		if spiking {
			script = spike + script
		}
		began := time.Now()
		if err := m.expect(ctx, script, fmt.Sprintln(step)); err != nil {
			return err
		}
		if took := time.Since(began); !spiking {
			l.note(func() { l.quietSteps = append(l.quietSteps, took) })
		}
	}
	return nil
}
