package container

import (
	"sync"
	"time"

	"github.com/dsec-sandbox/dsec/internal/fault"
)

// health is what Check remembers.
type health struct {
	mu        sync.Mutex // guards the rest
	lost      error
	oomKills  int64
	limitHits int64     // as of the last kill
	ownKill   time.Time // when a kill was last put down to the sandbox's own limit
}

func (s *sandbox) Check() error {
	select {
	case <-s.released:
		return fault.Unavailable.Errorf("the node has let go of the sandbox")
	default:
	}
	s.health.mu.Lock()
	defer s.health.mu.Unlock()
	if s.health.lost == nil {
		s.health.lost = s.examine()
	}
	return s.health.lost
}

func (s *sandbox) examine() error {
	for _, layer := range s.layers {
		if err := layer.handle.Err(); err != nil {
			return err
		}
	}
	if !s.agent.alive() {
		return fault.SandboxLost.Errorf("its agent died")
	}
	return s.blameOOMKills()
}

// blameOOMKills returns an error if the kernel killed one of the sandbox's processes although the
// sandbox was within its limit. Counters that cannot be read blame nobody.
func (s *sandbox) blameOOMKills() error {
	// The hit that explains a kill may have been counted along with the kill before it.
	const sameEpisode = 2 * time.Second
	h := &s.health
	kills, _ := s.group.OOMKills()
	if kills <= h.oomKills {
		return nil
	}
	hits, _ := s.group.LimitHits()
	if hits == h.limitHits && time.Since(h.ownKill) > sameEpisode {
		return fault.SandboxLost.Errorf("the node ran out of memory, and the kernel killed one of its processes")
	}
	h.oomKills, h.limitHits, h.ownKill = kills, hits, time.Now()
	return nil
}

// StalledSince reports whether a read of one of the sandbox's layers has waited for the store since t.
func (s *sandbox) StalledSince(t time.Time) bool {
	for _, layer := range s.layers {
		if layer.handle.StalledSince(t) {
			return true
		}
	}
	return false
}
