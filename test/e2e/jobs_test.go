package e2e

import (
	"slices"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func sortedIDs(boxes ...*dsec.Sandbox) []string {
	var ids []string
	for _, box := range boxes {
		ids = append(ids, box.ID)
	}
	slices.Sort(ids)
	return ids
}

func TestLabelsAndJobsSelectSandboxes(t *testing.T) {
	t.Parallel()
	client, ctx := harness.Shared(t).NewTenant(t, dsec.Quota{}), t.Context()
	a := got(client.Create(ctx, dsec.Spec{Job: "one", Labels: map[string]string{"task": "x", "split": "train"}}))(t)
	b := got(client.Create(ctx, dsec.Spec{Job: "one", Labels: map[string]string{"task": "y", "split": "train"}}))(t)
	c := got(client.Create(ctx, dsec.Spec{Job: "two", Labels: map[string]string{"task": "x"}}))(t)
	lists := func(filter dsec.Filter, want ...*dsec.Sandbox) {
		t.Helper()
		if found := sortedIDs(got(client.List(ctx, filter))(t)...); !slices.Equal(found, sortedIDs(want...)) {
			t.Errorf("%+v lists %v, want %v", filter, found, sortedIDs(want...))
		}
	}
	lists(dsec.Filter{}, a, b, c)
	lists(dsec.Filter{Job: "one"}, a, b)
	lists(dsec.Filter{Labels: map[string]string{"task": "x"}}, a, c)
	lists(dsec.Filter{Labels: map[string]string{"task": "x", "split": "train"}}, a)
	lists(dsec.Filter{Job: "three"})

	got(b.Update(ctx, dsec.Update{Labels: map[string]string{"task": "x", "split": ""}}))(t)
	lists(dsec.Filter{Job: "one", Labels: map[string]string{"task": "x"}}, a, b)
	lists(dsec.Filter{Labels: map[string]string{"split": "train"}}, a)

	got(client.Job("one").Pause(ctx))(t)
	lists(dsec.Filter{State: "paused"}, a, b)
	got(client.Job("one").Resume(ctx))(t)
	lists(dsec.Filter{State: "running"}, a, b, c)
	if count := got(client.Job("one").Destroy(ctx))(t); count != 2 {
		t.Errorf("destroying a job of 2 counted %d", count)
	}
	lists(dsec.Filter{}, c)
	_, err := client.Job("").Destroy(ctx)
	failsAs(t, err, dsec.ErrInvalidArgument, "no job")
	succeeds(t, c.Destroy(ctx))
}

func TestCreateManyRepeatsWithItsKey(t *testing.T) {
	t.Parallel()
	client, ctx := harness.Shared(t).Client, t.Context()
	spec := dsec.Spec{Key: t.Name(), Job: t.Name(), Env: map[string]string{"A": "1"}}
	first := got(client.CreateMany(ctx, 12, spec))(t)
	more := got(client.CreateMany(ctx, 20, spec))(t)
	for i, box := range more {
		if i < len(first) && box.ID != first[i].ID {
			t.Errorf("sandbox %d was %s, and then %s", i, first[i].ID, box.ID)
		}
		prints(t, box, "echo $A >>/mine; cat /mine", "1\n")
	}
	spec.Key += "/7"
	if got(client.Create(ctx, spec))(t).ID != first[7].ID {
		t.Errorf("the key %s does not find sandbox 7", spec.Key)
	}
	if count := got(client.Job(t.Name()).Destroy(ctx))(t); count != 20 {
		t.Errorf("the job had %d sandboxes, want 20", count)
	}
}
