package agent

import (
	"sync"
	"time"
)

// clock measures the time that the sandbox has been allowed to run.
type clock struct {
	mu       sync.Mutex // guards the fields below, and those of every alarm
	origin   time.Time  // moves forward by the length of each pause
	pausedAt time.Time  // zero while running
	overdue  map[*alarm]struct{}
}

func (c *clock) setPaused(paused bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case paused && c.pausedAt.IsZero():
		c.pausedAt = time.Now()
	case !paused && !c.pausedAt.IsZero():
		c.origin, c.pausedAt = c.origin.Add(time.Since(c.pausedAt)), time.Time{}
		for a := range c.overdue {
			a.timer.Reset(0)
		}
		c.overdue = nil
	}
}

func (c *clock) paused() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.pausedAt.IsZero()
}

func (c *clock) now() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nowLocked()
}

func (c *clock) nowLocked() time.Duration {
	if c.pausedAt.IsZero() {
		return time.Since(c.origin)
	}
	return c.pausedAt.Sub(c.origin)
}

// alarm closes C after a time on its clock.
type alarm struct {
	C       chan struct{}
	clock   *clock
	set     time.Duration
	length  time.Duration
	timer   *time.Timer
	stopped bool
}

// after returns an alarm, which the caller must stop. With a length of zero it never rings.
func (c *clock) after(length time.Duration) *alarm {
	a := &alarm{clock: c, length: length}
	if length > 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		a.C, a.set, a.timer = make(chan struct{}), c.nowLocked(), time.AfterFunc(length, a.check)
	}
	return a
}

func (a *alarm) check() {
	c := a.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	switch left := a.length - (c.nowLocked() - a.set); {
	case a.stopped:
	case !c.pausedAt.IsZero():
		if c.overdue == nil {
			c.overdue = map[*alarm]struct{}{}
		}
		c.overdue[a] = struct{}{}
	case left > 0:
		a.timer.Reset(left)
	default:
		a.stopped = true
		close(a.C)
	}
}

func (a *alarm) stop() {
	if a.timer == nil {
		return
	}
	a.clock.mu.Lock()
	defer a.clock.mu.Unlock()
	a.stopped = true
	a.timer.Stop()
	delete(a.clock.overdue, a)
}
