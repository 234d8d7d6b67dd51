package egress

import "sync/atomic"

const (
	maxConnections        = 512 // of one sandbox
	guaranteedConnections = 8   // of one sandbox, however many the others hold
)

// A Budget keeps the connections of all sandboxes from using up the node's descriptors.
type Budget struct {
	limit int64
	open  atomic.Int64
}

// NewBudget returns a budget for a process that may open so many descriptors. A connection takes
// two sockets and a pipe, and connections get a quarter of the whole.
func NewBudget(descriptors uint64) *Budget {
	return &Budget{limit: int64(min(descriptors, 1<<30) / 16)}
}

// take admits one more connection of a sandbox that holds some already.
func (b *Budget) take(held int) bool {
	if held >= maxConnections || held >= guaranteedConnections && b.open.Load() >= b.limit {
		return false
	}
	b.open.Add(1)
	return true
}

func (b *Budget) release() { b.open.Add(-1) }
