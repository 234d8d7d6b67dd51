package layers

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/dsec-sandbox/dsec/internal/bench"
	"github.com/dsec-sandbox/dsec/internal/bench/corpus"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

const (
	mib            = 1 << 20
	scatteredFiles = 40
)

func filesOf(mb int) corpus.Files {
	return corpus.Files{Seed: uint64(mb), Count: (mb*1e6 + mib - 1) / mib, Size: mib}
}

func layerOf(mb int) string { return fmt.Sprint("files-", mb) }

// coldStarts starts on a small and a large layer that the node has never seen, and reads one file.
func (r *run) coldStarts(ctx context.Context) error {
	r.env.Sayf("making layers of %d and %d MB", r.SmallMB, r.LargeMB)
	sizes := []int{r.SmallMB, r.LargeMB}
	for _, mb := range sizes {
		if _, err := filesOf(mb).Import(ctx, r.server.Client, layerOf(mb)); err != nil {
			return err
		}
	}
	var samples [2]bench.Samples
	for round := range r.Rounds {
		if err := r.keepOnlyBase(ctx); err != nil {
			return err
		}
		for _, side := range []int{round % 2, 1 - round%2} {
			files := filesOf(sizes[side])
			err := r.timeStart(ctx, &samples[side], layerOf(sizes[side]), func(box *dsec.Sandbox) error {
				return files.Read(ctx, box, []int{rand.IntN(files.Count)})
			})
			if err != nil {
				return err
			}
		}
	}
	for side, mb := range sizes {
		r.report.Add(fmt.Sprintf("cold start on a layer of %d MB", mb), samples[side].Median(), "ms")
	}
	r.report.AtMost("the large one takes longer by", samples[1].Median()/samples[0].Median(), "x", 1.25)
	r.report.Notef("A cold start reads one file of 1 MiB from a store that gives %d MB/s, with %s a request.", r.Store.MBPerSecond, r.Store.Latency)
	return r.scatteredReads(ctx)
}

// keepOnlyBase empties the cache, and then fetches what the commands need of base.
func (r *run) keepOnlyBase(ctx context.Context) error {
	if err := r.server.RestartCold(ctx, r.Store.Flag(r.storeDir)); err != nil {
		return err
	}
	return r.timeStart(ctx, new(bench.Samples), "archive", func(box *dsec.Sandbox) error {
		return bench.Succeeded(box.Exec(ctx, dsec.Script("cat /dev/null | wc -c")))
	})
}

// scatteredReads counts all that reading some files adds to the cache, with the layer's metadata.
func (r *run) scatteredReads(ctx context.Context) error {
	if err := r.keepOnlyBase(ctx); err != nil {
		return err
	}
	files, before := filesOf(r.LargeMB), r.server.CachedBytes()
	which := rand.Perm(files.Count)[:min(scatteredFiles, (files.Count+9)/10)]
	err := r.timeStart(ctx, new(bench.Samples), layerOf(r.LargeMB), func(box *dsec.Sandbox) error { return files.Read(ctx, box, which) })
	fetched := float64(r.server.CachedBytes() - before)
	r.report.AtMost(fmt.Sprintf("bytes fetched for each byte of %d scattered files of 1 MiB", len(which)), fetched/float64(len(which)*mib), "x", 3)
	return err
}
