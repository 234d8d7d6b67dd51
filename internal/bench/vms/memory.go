package vms

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/dsec-sandbox/dsec/internal/bench"
	"github.com/dsec-sandbox/dsec/internal/bench/corpus"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

const sampleInterval = time.Second

// use is the guests' memory in MiB, from their first read to the end of their idling.
type use struct{ peak, mean float64 }

func (r *run) memory(ctx context.Context) error {
	files := corpus.Files{Seed: 1, Count: r.ReadMB, Size: 1 << 20}
	if _, err := files.Import(ctx, r.server.Client, "read"); err != nil {
		return err
	}
	var uses [3]use
	for i, side := range []struct {
		dax           bool
		reclaim, idle time.Duration
	}{{true, 0, 0}, {false, 0, r.Idle}, {false, r.ReclaimAfter, r.Idle}} {
		flags := []string{fmt.Sprint("--vm-dax=", side.dax), fmt.Sprint("--vm-reclaim-after=", side.reclaim)}
		r.env.Sayf("%d guests read %d MiB each, with %s", r.Guests, r.ReadMB, strings.Join(flags, " "))
		err := r.server.RestartWith(ctx, r.flags(flags...)...)
		if err == nil {
			uses[i], err = r.readAndIdle(ctx, files, side.idle)
		}
		if err != nil {
			return err
		}
	}
	r.report.Add("peak memory, with DAX", uses[0].peak, "MiB")
	r.report.Add("peak memory, without", uses[1].peak, "MiB")
	r.report.AtLeast("peak memory, saved by DAX", 100*(1-uses[0].peak/uses[1].peak), "%", 50)
	r.report.Add("mean memory, with reclaim", uses[2].mean, "MiB")
	r.report.Add("mean memory, without", uses[1].mean, "MiB")
	r.report.AtLeast("mean memory, saved by reclaim", 100*(1-uses[2].mean/uses[1].mean), "%", 30)
	r.report.Notef("Memory is the proportional set size of %d monitors. It has the layers with DAX, and leaves out the host's cache of them without.", r.Guests)
	r.report.Notef("The mean is over the reading and %v of idling, without DAX, and with --vm-reclaim-after %v.", r.Idle, r.ReclaimAfter)
	return nil
}

func (r *run) readAndIdle(ctx context.Context, files corpus.Files, idle time.Duration) (u use, err error) {
	boxes := make([]*dsec.Sandbox, r.Guests)
	if err := bench.Parallel(ctx, r.Guests, 2, func(ctx context.Context, i int) (err error) {
		boxes[i], err = r.create(ctx, "read")
		return err
	}); err != nil {
		return u, err
	}
	monitors := monitorsOf(boxes)
	if len(monitors) != len(boxes) {
		return u, fmt.Errorf("found %d monitors for %d guests", len(monitors), len(boxes))
	}
	finished := make(chan error, 1)
	go func() {
		err := bench.Parallel(ctx, r.Guests, r.Guests, func(ctx context.Context, i int) error {
			result, err := boxes[i].Exec(ctx, dsec.Script("cat /data/* >/dev/null && ls /data | wc -l"))
			if err := bench.Succeeded(result, err); err != nil || result.Text() == fmt.Sprintln(files.Count) {
				return err
			}
			return fmt.Errorf("a guest read %q files of %d", result.Text(), files.Count)
		})
		if err == nil {
			select {
			case <-time.After(idle):
			case <-ctx.Done():
			}
		}
		finished <- errors.Join(err, ctx.Err())
	}()
	began := time.Now()
	for last, over := began, false; !over; last = time.Now() {
		select {
		case err = <-finished:
			over = true
		case <-time.After(sampleInterval):
		}
		now, readErr := proportionalMiB(monitors)
		if err := errors.Join(err, readErr); err != nil {
			return u, err
		}
		u.peak, u.mean = max(u.peak, now), u.mean+now*time.Since(last).Seconds()
	}
	u.mean /= time.Since(began).Seconds()
	return u, bench.Parallel(ctx, r.Guests, r.Guests, func(ctx context.Context, i int) error { return boxes[i].Destroy(ctx) })
}

// monitorsOf returns the folders in /proc of the processes in the sandboxes' cgroups.
func monitorsOf(boxes []*dsec.Sandbox) []string {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	return slices.DeleteFunc(processes, func(dir string) bool {
		cgroups, _ := os.ReadFile(dir + "/cgroup")
		return !slices.ContainsFunc(boxes, func(box *dsec.Sandbox) bool { return strings.Contains(string(cgroups), "/vm."+box.ID) })
	})
}

func proportionalMiB(processes []string) (total float64, _ error) {
	for _, dir := range processes {
		text, err := os.ReadFile(dir + "/smaps_rollup")
		var kib float64
		if _, rest, _ := strings.Cut(string(text), "\nPss:"); err == nil {
			_, err = fmt.Sscan(rest, &kib)
		}
		if err != nil {
			return 0, fmt.Errorf("measure a monitor: %w", err)
		}
		total += kib / 1024
	}
	return total, nil
}
