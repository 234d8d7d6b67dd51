// Package names measures how look-up, listing and collection bear a growing catalog.
//
// It runs the gateway's library and etcd in this process, where the heap can be read.
package names

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"

	dsecv1 "github.com/dsec-sandbox/dsec/api/dsec/v1"
	"github.com/dsec-sandbox/dsec/internal/bench"
	"github.com/dsec-sandbox/dsec/internal/cluster"
	"github.com/dsec-sandbox/dsec/internal/fault"
	"github.com/dsec-sandbox/dsec/internal/gateway/library"
	"github.com/dsec-sandbox/dsec/internal/image"
	"github.com/dsec-sandbox/dsec/internal/layer"
	"github.com/dsec-sandbox/dsec/internal/rpc"
	"github.com/dsec-sandbox/dsec/internal/store"
)

const (
	project = "root"
	// fewNames is the size of the catalog that the full one is compared with.
	fewNames = 1000
	// One layer in garbageShare is published and never named.
	garbageShare = 10
)

type run struct {
	library.Config
	library *library.Library
	report  bench.Report
}

func nameOf(i int) string { return fmt.Sprintf("task/%07d:v1", i) }

// Run grows a catalog to count images, each with a layer of its own.
func Run(ctx context.Context, env bench.Env, count int) (*bench.Report, error) {
	if count < 2*fewNames {
		return nil, fault.InvalidArgument.Errorf("--names must be at least %d", 2*fewNames)
	}
	if err := env.NeedDisk(int64(count) * 20_000); err != nil {
		return nil, err
	}
	db, err := cluster.Embed(ctx, filepath.Join(env.Dir, "etcd"))
	if err != nil {
		return nil, err
	}
	defer db.Close()
	r := &run{Config: library.Config{InUse: func(context.Context, func(digest.Digest)) error { return nil }}}
	if r.Catalog, err = cluster.OpenCatalog(ctx, db); err != nil {
		return nil, err
	}
	if r.Store, err = store.Open(ctx, filepath.Join(env.Dir, "store")); err != nil {
		return nil, err
	}
	r.library, ctx = library.New(r.Config), rpc.WithProject(ctx, project)

	var lookUps []float64
	for _, span := range [][2]int{{0, fewNames}, {fewNames, count}} {
		from, to := span[0], span[1]
		env.Sayf("growing the catalog to %d images", to)
		err := bench.Parallel(ctx, to-from, 64, func(ctx context.Context, i int) error { return r.add(ctx, from+i) })
		if err != nil {
			return nil, err
		}
		unix.Sync() // Those writes must not slow what is measured.
		lookUp, err := r.measure(ctx, from, to)
		if err != nil {
			return nil, err
		}
		lookUps = append(lookUps, lookUp)
	}
	r.report.AtMost("a look-up takes longer by", lookUps[1]/lookUps[0], "x", 1.5)
	r.report.Notef("Each name is looked up for the first time, so from etcd. Memory is the peak growth of the live heap.")
	return &r.report, nil
}

func (r *run) add(ctx context.Context, i int) error {
	lease := layer.NewLease(filler{r.Store})
	defer lease.Lapse()
	publish := func(text string) (digest.Digest, error) {
		return lease.Publish(ctx, layer.Image{Data: bytes.NewReader([]byte(text)), Size: int64(len(text))})
	}
	d, err := publish(nameOf(i))
	if err == nil && i%garbageShare == 0 {
		_, err = publish("garbage beside " + nameOf(i))
	}
	if err == nil {
		d, err = image.Save(ctx, filler{r.Store}, image.Manifest{Layers: []digest.Digest{d}})
	}
	if err == nil {
		_, err = r.Catalog.Put(ctx, cluster.Entry{Project: project, Kind: cluster.Image, Name: nameOf(i), Digest: d})
	}
	return err
}

// measure reports on a catalog that has just grown from one size to another.
func (r *run) measure(ctx context.Context, from, to int) (lookUpMS float64, err error) {
	var lookUps bench.Samples
	for _, i := range rand.Perm(to - from)[:fewNames] {
		err := lookUps.Time(func() error {
			_, err := r.Catalog.Resolve(ctx, project, cluster.Image, nameOf(from+i))
			return err
		})
		if err != nil {
			return 0, err
		}
	}
	r.report.Add(fmt.Sprintf("%d names: look-up", to), lookUps.Median(), "ms")
	if err := r.watch(fmt.Sprintf("%d names: listing", to), func() error { return r.list(ctx, to) }); err != nil {
		return 0, err
	}
	return lookUps.Median(), r.watch(fmt.Sprintf("%d names: collection", to), func() error {
		collected, err := r.library.Collect(ctx, &dsecv1.CollectRequest{})
		if want := (to - from + garbageShare - 1) / garbageShare; err == nil && collected.GetLayers() != int64(want) {
			return fmt.Errorf("collected %d layers, not %d", collected.GetLayers(), want)
		}
		return err
	})
}

func (r *run) list(ctx context.Context, want int) error {
	request, listed := &dsecv1.ListImagesRequest{PageSize: 1000}, 0
	for more := true; more; more = request.GetPageToken() != "" {
		page, err := r.library.ListImages(ctx, request)
		if err != nil {
			return err
		}
		listed += len(page.GetImages())
		request.PageToken = page.GetNextPageToken()
	}
	if listed != want {
		return fmt.Errorf("listed %d names, not %d", listed, want)
	}
	return nil
}

// watch reports the time that do takes, and the most memory that it holds.
func (r *run) watch(name string, do func() error) error {
	before, peak := liveHeap(), 0.0
	began, done := time.Now(), make(chan error, 1)
	go func() { done <- do() }()
	for {
		select {
		case err := <-done:
			r.report.Add(name, time.Since(began).Seconds(), "s")
			r.report.AtMost(name+", memory", max(peak, liveHeap()-before), "MB", 64)
			return err
		case <-time.After(250 * time.Millisecond):
			peak = max(peak, liveHeap()-before)
		}
	}
}

func liveHeap() (mb float64) {
	runtime.GC()
	sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(sample)
	return float64(sample[0].Value.Uint64()) / 1e6
}
