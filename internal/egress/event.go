package egress

import (
	"sync"
	"time"
)

// An Event is something about a sandbox's network that its trainer should know.
type Event struct {
	Kind   EventKind
	Target string // a name, or HOST:PORT
	Reason string
}

// EventKind says what happened.
type EventKind int

// The kinds of event.
const (
	ConnectionRefused EventKind = iota
	LookupRefused
	ConnectionCut // its grant was taken away
	Unreachable   // granted, but the node could not get through
)

const (
	reasonNotGranted = "not granted"

	// One attempt is many packets: a look-up asks for A and AAAA, and clients retry.
	repeatWindow = time.Second
	maxRecent    = 256
)

// recentEvents drops an event that repeats one just reported.
type recentEvents struct {
	mu    sync.Mutex // guards the rest
	since time.Time
	seen  map[Event]bool
}

func (r *recentEvents) first(event Event) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) > repeatWindow || len(r.seen) == maxRecent {
		r.since, r.seen = time.Now(), map[Event]bool{}
	}
	seen := r.seen[event]
	r.seen[event] = true
	return !seen
}

func (p *Proxy) report(event Event) {
	if p.recent.first(event) {
		p.config.Report(event)
	}
}
