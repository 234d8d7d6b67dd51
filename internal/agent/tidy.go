package agent

import (
	"runtime"
	"runtime/debug"
	"sync"
	"syscall"
	"time"
)

const (
	tidyDelay = time.Second
	// tidyGarbage is roughly what a first collection costs in tables of its own.
	tidyGarbage = 256 << 10
	// frameGarbage is a guess at what handling any frame leaves behind.
	frameGarbage = 2 << 10
	// idleThreads is the runtime's monitor and template, the host's thread, and two to run on.
	idleThreads = 5
)

// tidy gives back memory and threads once a burst of work is over. Left alone, the runtime would
// keep 4 MiB of garbage and every thread that it ever needed, in each of thousands of sandboxes.
var tidy tidier

type tidier struct {
	mu      sync.Mutex // guards the fields below
	garbage int
	timer   *time.Timer
}

// note records work that left about this many bytes of garbage.
func (t *tidier) note(bytes int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.garbage += bytes + frameGarbage
	if t.timer == nil {
		t.timer = time.AfterFunc(tidyDelay, t.run)
	} else {
		t.timer.Reset(tidyDelay)
	}
}

func (t *tidier) run() {
	t.mu.Lock()
	collect := t.garbage >= tidyGarbage
	if collect {
		t.garbage = 0
	}
	t.mu.Unlock()
	if collect {
		debug.FreeOSMemory()
	}
	threads, _ := runtime.ThreadCreateProfile(nil)
	for range threads - idleThreads {
		ended := make(chan struct{})
		go endThread(ended)
		<-ended
	}
}

// endThread uses the rule that a goroutine which exits while locked takes its thread along.
func endThread(ended chan struct{}) {
	runtime.LockOSThread()
	defer close(ended)
	if syscall.Gettid() == syscall.Getpid() {
		// The main thread cannot end. Holding it makes the next goroutine land on another.
		other := make(chan struct{})
		go endThread(other)
		<-other
		runtime.UnlockOSThread()
	}
}
