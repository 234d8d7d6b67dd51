package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	api "github.com/dsec-sandbox/dsec/api/dsec/v1/dsecv1connect"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

// moveMetadata stops a server, and copies its embedded etcd to an outside one.
func moveMetadata(t *testing.T, s *harness.Server, etcd *harness.Etcd) {
	t.Helper()
	s.Kill(t)
	if out, err := s.CLI(slices.Concat([]string{"cluster", "move-metadata", "--data", s.DataDir}, etcd.Flags())...).CombinedOutput(); err != nil {
		t.Fatalf("move the metadata: %v: %s", err, out)
	}
}

func TestServeGrowsASecondGateway(t *testing.T) {
	t.Parallel()
	etcd := harness.StartEtcd(t, harness.NewNetwork(t).AddHost(t))
	s, ctx := harness.Start(t, harness.Options{}), t.Context()
	old := s.NewTenant(t, dsec.Quota{Sandboxes: 1})
	survivor := got(old.Create(ctx, dsec.Spec{}))(t)

	moveMetadata(t, s, etcd)
	if out, err := s.CLI("serve", "--data", s.DataDir, "--listen", "127.0.0.1:0").CombinedOutput(); err == nil || !strings.Contains(string(out), "give --etcd") {
		t.Fatalf("starting on the metadata that was left behind: %v: %s", err, out)
	}
	s.Restart(t, etcd.Flags()...)
	cluster := s.Cluster()
	second := harness.Start(t, harness.Options{Role: "gateway", Args: append(etcd.Flags(), "--store", cluster.Store)})
	cluster.AddNode(t, "a", nil)
	cluster.Join = second.URL
	cluster.AddNode(t, "b", nil)
	through := func(token string) []*dsec.Client {
		return []*dsec.Client{harness.Connect(t, dsec.Config{URL: s.URL, Token: token}), harness.Connect(t, dsec.Config{URL: second.URL, Token: token})}
	}

	t.Run("the move kept tokens, names, quotas and sandboxes", func(t *testing.T) {
		for _, client := range through(old.Token) {
			prints(t, client.Sandbox(survivor.ID), "echo here", "here\n")
			_, err := client.Create(ctx, dsec.Spec{})
			failsAs(t, err, dsec.ErrQuotaExceeded, "quota of 1")
		}
	})

	t.Run("a key makes one sandbox", func(t *testing.T) {
		gateways := through(s.NewTenant(t, dsec.Quota{}).Token)
		var found [12][4]string
		var racers sync.WaitGroup
		for key := range found {
			for try := range found[key] {
				racers.Go(func() {
					if box, err := gateways[try%2].Create(ctx, dsec.Spec{Key: fmt.Sprint("key ", key), Job: "keyed"}); err != nil {
						t.Error(err)
					} else {
						found[key][try] = box.ID
					}
				})
			}
		}
		racers.Wait()
		for key, ids := range found {
			if len(slices.Compact(ids[:])) != 1 {
				t.Errorf("key %d gave %v", key, ids)
			}
		}
		if count := got(gateways[1].Job("keyed").Destroy(ctx))(t); count != len(found) {
			t.Errorf("%d keys made %d sandboxes", len(found), count)
		}
	})

	t.Run("a listing spans the nodes in pages", func(t *testing.T) {
		boxes := got(s.Client.CreateMany(ctx, 12, dsec.Spec{Job: "paged"}))(t)
		var listed []string
		var page struct {
			Sandboxes     []struct{ ID string }
			NextPageToken string
		}
		for pages := 0; pages == 0 || page.NextPageToken != ""; pages++ {
			_, reply := curlJSON(t, s, api.SandboxServiceListProcedure, `{"job": "paged", "page_size": 5, "page_token": "`+page.NextPageToken+`"}`)
			page.NextPageToken = ""
			succeeds(t, json.Unmarshal([]byte(reply), &page))
			for _, box := range page.Sandboxes {
				listed = append(listed, box.ID)
			}
			if len(page.Sandboxes) > 5 || pages > 2 {
				t.Fatalf("page %d has %d sandboxes", pages, len(page.Sandboxes))
			}
		}
		if !slices.Equal(listed, sortedIDs(boxes...)) || len(countByNode(boxes)) < 2 {
			t.Errorf("listed %v, and created %v", listed, sortedIDs(boxes...))
		}
		got(s.Client.Job("paged").Destroy(ctx))(t)
	})

	t.Run("racing gateways fill a quota exactly", func(t *testing.T) {
		const quota = 7
		gateways := through(s.NewTenant(t, dsec.Quota{Sandboxes: quota}).Token)
		var racers sync.WaitGroup
		for i := range 40 {
			racers.Go(func() {
				if _, err := gateways[i%2].Create(ctx, dsec.Spec{Job: "race"}); err != nil && !errors.Is(err, dsec.ErrQuotaExceeded) {
					t.Error(err)
				}
			})
		}
		racers.Wait()
		if count := got(gateways[0].Job("race").Destroy(ctx))(t); count != quota {
			t.Errorf("a quota of %d let %d sandboxes through", quota, count)
		}
	})

	t.Run("a quota holds while its slices move", func(t *testing.T) {
		const quota = 5
		gateways := through(s.NewTenant(t, dsec.Quota{MemoryMB: quota * 100}).Token)
		// held never counts more than the nodes do: it rises after a create, and falls before a destroy.
		var held, made, refused atomic.Int32
		var racers sync.WaitGroup
		for i := range 8 {
			racers.Go(func() {
				for made.Load() < 80 && !t.Failed() {
					size := 1 + rand.IntN(2)
					// Asking for one node at a time is what makes the slices move.
					spec := dsec.Spec{MemoryMB: 100 * size, NodeLabels: map[string]string{"name": []string{"a", "b"}[made.Load()/10%2]}}
					box, err := gateways[i%2].Create(ctx, spec)
					if errors.Is(err, dsec.ErrQuotaExceeded) {
						refused.Add(1)
						time.Sleep(5 * time.Millisecond)
						continue
					} else if err != nil {
						t.Error(err)
						return
					}
					if now := held.Add(int32(size)); now > quota {
						t.Errorf("%d00 MB are in use against a quota of %d00", now, quota)
					}
					made.Add(1)
					time.Sleep(20 * time.Millisecond)
					held.Add(-int32(size))
					if err := box.Destroy(ctx); err != nil {
						t.Error(err)
					}
				}
			})
		}
		racers.Wait()
		if refused.Load() == 0 {
			t.Error("the racers never met the quota")
		}
	})
}
