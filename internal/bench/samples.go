package bench

import (
	"context"
	"math"
	"slices"
	"time"
)

// Samples are the times that one thing took.
type Samples []time.Duration

// Time runs f and adds the time that it took, unless it fails.
func (s *Samples) Time(f func() error) error {
	start := time.Now()
	err := f()
	if err == nil {
		*s = append(*s, time.Since(start))
	}
	return err
}

// Percentile returns, in milliseconds, the least sample that p percent of all do not exceed.
func (s Samples) Percentile(p float64) float64 {
	if len(s) == 0 {
		return 0
	}
	rank := int(math.Ceil(p / 100 * float64(len(s))))
	return slices.Sorted(slices.Values(s))[max(rank, 1)-1].Seconds() * 1000
}

// Median is the 50th percentile.
func (s Samples) Median() float64 { return s.Percentile(50) }

// Sleep waits for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(d):
		return nil
	}
}
