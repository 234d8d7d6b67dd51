package container

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dsec-sandbox/dsec/internal/backend"
)

// reclaim is the taking back of a sandbox's memory, or its return, which go on in the background.
type reclaim struct {
	mu     sync.Mutex // guards the rest
	cancel context.CancelFunc
	done   chan struct{}
}

// replace stops the work under way and starts next, unless that is nil. The channel is closed when
// both have ended.
func (r *reclaim) replace(next func(context.Context)) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cancel != nil {
		r.cancel()
	}
	ctx, cancel := context.WithCancel(context.Background())
	earlier, done := r.done, make(chan struct{})
	r.cancel, r.done = cancel, done
	go func() {
		defer close(done)
		defer cancel()
		if earlier != nil {
			<-earlier
		}
		if next != nil && ctx.Err() == nil {
			next(ctx)
		}
	}()
	return done
}

// inBackground replaces the work on the sandbox's memory.
func (s *sandbox) inBackground(work func(context.Context)) <-chan struct{} {
	return s.reclaim.replace(func(ctx context.Context) {
		if leave, err := s.stay(); err == nil {
			defer leave()
			work(ctx)
		}
	})
}

// stopReclaim must come before the removal of the cgroups, which would otherwise wait for a write
// to them while it holds a lock on every cgroup of the host.
func (s *sandbox) stopReclaim() {
	s.reclaim.mu.Lock()
	started := s.reclaim.done != nil
	s.reclaim.mu.Unlock()
	if started {
		<-s.reclaim.replace(nil)
	}
}

func (s *sandbox) Pause(ctx context.Context) error {
	if err := s.Freeze(ctx); err != nil {
		return err
	}
	s.Reclaim(ctx)
	return nil
}

// Reclaim implements backend.Reclaimer.
func (s *sandbox) Reclaim(ctx context.Context) {
	const wait = 2 * time.Second // after which it carries on in the background
	done := s.inBackground(func(ctx context.Context) {
		select {
		case s.backend.reclaiming <- struct{}{}:
			defer func() { <-s.backend.reclaiming }()
		case <-ctx.Done():
			return
		}
		if err := s.group.Reclaim(ctx); err != nil {
			s.backend.config.Log.Warn("cannot reclaim memory", "sandbox", s.spec.ID, "error", err)
		}
	})
	select {
	case <-done:
	case <-ctx.Done():
	case <-time.After(wait):
	}
}

// MemoryBytes implements backend.Reclaimer.
func (s *sandbox) MemoryBytes() int64 {
	leave, err := s.stay()
	if err != nil {
		return 0
	}
	defer leave()
	bytes, _ := s.group.Memory() // one that is gone has none
	return bytes
}

func (s *sandbox) Resume(ctx context.Context) error {
	s.inBackground(func(ctx context.Context) {
		if s.group.Swapped() == 0 {
			return
		}
		for _, pid := range s.group.PIDs() {
			prefetch(ctx, pid)
		}
	})
	return s.Thaw(ctx)
}

// prefetch reads a process's memory back from swap in bulk, ahead of its page faults. It is only
// advice, so it ignores errors.
func prefetch(ctx context.Context, pid int) {
	p, err := findProcess(pid)
	if err != nil {
		return
	}
	defer p.close()
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &access); err == nil && access == "rw-p" && ctx.Err() == nil {
			_ = p.control(func(pidfd uintptr) { willNeed(pidfd, unix.RemoteIovec{Base: start, Len: int(end - start)}) })
		}
	}
}

// AllowTasks implements backend.Confined.
func (b *Backend) AllowTasks(more int64) { b.cgroups.AllowTasks(more) }

// Room implements backend.Confined.
func (b *Backend) Room() backend.Room { return backend.Room(b.cgroups.Room()) }
