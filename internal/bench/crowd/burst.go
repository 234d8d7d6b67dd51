package crowd

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/dsec-sandbox/dsec/internal/backend/container"
	"github.com/dsec-sandbox/dsec/internal/bench"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

const (
	burstJob = "burst"
	// settle lets agents tidy up, and the kernel finish what it does in the background.
	settle = 3 * time.Second
)

func (r *run) burst(ctx context.Context) error {
	warm, err := r.join(ctx, burstJob) // fills the caches, which would otherwise flatter the ratios
	if err == nil {
		err = bench.Succeeded(warm.Exec(ctx, dsec.Argv("/bin/true")))
	}
	if err != nil {
		return err
	}
	if err := bench.Sleep(ctx, settle); err != nil {
		return err
	}
	memory := bench.MemoryHeld()
	var members []member
	var creates, execs bench.Samples
	var total time.Duration
	for len(members) < r.Count {
		size := r.Batch
		if left := r.Count - r.Batch - len(members); len(members) > 0 && left > 0 {
			size = min(size, left)
		}
		if len(members)+size == r.Count { // like the first, the last batch starts from rest
			if err := bench.Sleep(ctx, settle); err != nil {
				return err
			}
		}
		err := creates.Time(func() (err error) { members, err = r.grow(ctx, members, size); return err })
		if err != nil {
			return fmt.Errorf("after %d sandboxes: %w", len(members), err)
		}
		took := creates[len(creates)-1]
		total += took
		r.env.Sayf("%d sandboxes; the last %d took %v", len(members), size, took.Round(time.Millisecond))
		if len(members) == r.Batch || len(members) == r.Count {
			median, err := r.timeExec(ctx, members)
			if execs = append(execs, median); err != nil {
				return err
			}
		}
	}
	err = bench.Parallel(ctx, r.Count, 16, func(ctx context.Context, i int) error {
		return members[i].expect(ctx, "echo $own", fmt.Sprintln(i))
	})
	if err != nil {
		return err
	}
	r.report.Add("containers that answered in their shell", float64(len(members)), "")
	r.report.Add("time to start them", total.Seconds(), "s")
	r.compare(fmt.Sprint(r.Batch, " creates with a shell"), creates[0], creates[len(creates)-1])
	r.compare("exec", execs[0], execs[1])
	if err := r.idle(ctx); err != nil {
		return err
	}
	r.report.Add("memory of each, with its shell", float64(bench.MemoryHeld()-memory)/float64(r.Count)/(1<<20), "MiB")
	r.report.Notef("Each container asks for 1 CPU and 1 GiB. A batch is asked for all at once.")
	r.env.Sayf("destroying them")
	_, err = r.server.Client.Job(burstJob).Destroy(ctx)
	return err
}

// grow adds sandboxes, each of which keeps its number in its shell.
func (r *run) grow(ctx context.Context, members []member, count int) ([]member, error) {
	added := make([]member, count)
	err := bench.Parallel(ctx, count, count, func(ctx context.Context, i int) (err error) {
		if added[i], err = r.join(ctx, burstJob); err != nil {
			return err
		}
		return added[i].expect(ctx, fmt.Sprint("own=", len(members)+i), "")
	})
	if err != nil {
		return members, err
	}
	return append(members, added...), nil
}

// timeExec returns the median time of a command, each time in another sandbox.
func (r *run) timeExec(ctx context.Context, members []member) (time.Duration, error) {
	var times bench.Samples
	err := bench.Sleep(ctx, settle)
	for i := 0; i < r.Batch && err == nil; i++ {
		box := members[i*len(members)/r.Batch]
		err = times.Time(func() error { return bench.Succeeded(box.Exec(ctx, dsec.Argv("/bin/true"))) })
	}
	return time.Duration(times.Median() * float64(time.Millisecond)), err
}

func (r *run) compare(what string, few, many time.Duration) {
	r.report.Add(fmt.Sprintf("%s, at %d", what, r.Batch), few.Seconds()*1000, "ms")
	r.report.Add(fmt.Sprintf("%s, at %d", what, r.Count), many.Seconds()*1000, "ms")
	r.report.AtMost(fmt.Sprintf("%s: at %d / at %d", what, r.Count, r.Batch), float64(many)/float64(few), "x", 1.5)
}

func (r *run) idle(ctx context.Context) error {
	r.env.Sayf("leaving them idle for %v", r.Idle)
	if err := bench.Sleep(ctx, settle); err != nil {
		return err
	}
	machine := bench.ReadCPUTimes()
	before, err := r.cpuUsed()
	if err != nil {
		return err
	}
	if err := bench.Sleep(ctx, r.Idle); err != nil {
		return err
	}
	after, err := r.cpuUsed()
	percent := func(used time.Duration) float64 { return 100 * float64(used) / float64(r.Idle) }
	r.report.AtMost("idle CPU of the server and all containers", percent(after-before), "% of a core", 5)
	r.report.Add("idle CPU of the whole machine", percent(bench.ReadCPUTimes().Since(machine).Busy), "% of a core")
	return err
}

func (r *run) cpuUsed() (time.Duration, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", r.server.PID()))
	if err != nil {
		return 0, err
	}
	used, err := container.CPUUsed(r.server.DataDir)
	const userTime, tick = 11, 10 * time.Millisecond // counted from the field after the name
	for _, field := range strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))[userTime : userTime+2] {
		ticks, _ := strconv.Atoi(field)
		used += time.Duration(ticks) * tick
	}
	return used, err
}
