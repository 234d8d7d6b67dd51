package node

import dsecv1 "github.com/dsec-sandbox/dsec/api/dsec/v1"

// endings remembers the latest sandboxes that ended, so that NotFound can name the cause and a
// researcher can find a rollout that is over.
type endings struct {
	ring [4096]ending
	next int
}

type ending struct {
	rollout *dsecv1.Rollout
	reason  string
}

func (e *endings) add(rollout *dsecv1.Rollout, reason string) {
	e.ring[e.next] = ending{rollout, reason}
	e.next = (e.next + 1) % len(e.ring)
}

func (e *endings) reason(project, id string) (string, bool) {
	for _, ended := range &e.ring {
		if ended.rollout.GetId() == id && ended.rollout.GetProject() == project {
			return ended.reason, true
		}
	}
	return "", false
}

func (e *endings) rollouts() []*dsecv1.Rollout {
	var rollouts []*dsecv1.Rollout
	for _, ended := range &e.ring {
		if ended.rollout != nil {
			rollouts = append(rollouts, ended.rollout)
		}
	}
	return rollouts
}
