package e2e

import (
	"math"
	"strings"
	"testing"
	"time"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestBadTokenIsPermissionDenied(t *testing.T) {
	t.Parallel()
	s := harness.Shared(t)
	for token, cause := range map[string]string{
		"":                                "no token",
		"hunter2":                         "malformed",
		s.Token[:len(s.Token)-1]:          "malformed",
		"dsec_" + strings.Repeat("0", 48): "not valid",
	} {
		_, err := harness.Connect(t, dsec.Config{URL: s.URL, Token: token}).Create(t.Context(), dsec.Spec{})
		failsAs(t, err, dsec.ErrPermissionDenied, cause)
	}
}

func TestBadCreateNamesItsCause(t *testing.T) {
	t.Parallel()
	s := harness.Shared(t)
	for _, c := range []struct {
		spec  dsec.Spec
		class error
		cause string
	}{
		{dsec.Spec{Image: "no-such-image"}, dsec.ErrNotFound, "dsec image pull"},
		{dsec.Spec{Image: "base:no-such-tag"}, dsec.ErrNotFound, "base:no-such-tag"},
		{dsec.Spec{Image: "two words"}, dsec.ErrInvalidArgument, "two words"},
		{dsec.Spec{Layers: []string{"no-such-layer"}}, dsec.ErrNotFound, "no-such-layer"},
		{dsec.Spec{Snapshot: "no-such-snapshot"}, dsec.ErrNotFound, "no-such-snapshot"},
		{dsec.Spec{User: "no-such-user"}, dsec.ErrNotFound, "no-such-user"},
		{dsec.Spec{Backend: "docker"}, dsec.ErrInvalidArgument, "backend"},
		{dsec.Spec{NodeLabels: map[string]string{"gpu": "yes"}}, dsec.ErrUnsupported, "gpu"},
		{dsec.Spec{CPUs: math.NaN()}, dsec.ErrInvalidArgument, "cpus"},
		{dsec.Spec{MemoryMB: -1}, dsec.ErrInvalidArgument, "memory_mb"},
		{dsec.Spec{Lifetime: -time.Second}, dsec.ErrInvalidArgument, "lifetime"},
		{dsec.Spec{Workdir: "relative"}, dsec.ErrInvalidArgument, "workdir"},
		{dsec.Spec{Env: map[string]string{"A=B": "1"}}, dsec.ErrInvalidArgument, "A=B"},
		{dsec.Spec{Key: strings.Repeat("k", 5000)}, dsec.ErrInvalidArgument, "key"},
	} {
		c.spec.Job = t.Name()
		_, err := s.Client.Create(t.Context(), c.spec)
		failsAs(t, err, c.class, c.cause)
		_, err = s.Client.CreateMany(t.Context(), 2, c.spec)
		failsAs(t, err, c.class, c.cause)
	}
	if left := got(s.Client.List(t.Context(), dsec.Filter{Job: t.Name()}))(t); len(left) > 0 {
		t.Errorf("the creates that failed left %d sandboxes", len(left))
	}
}

func TestBadCallNamesItsCause(t *testing.T) {
	t.Parallel()
	s, ctx := harness.Shared(t), t.Context()
	box := s.Create(t, dsec.Spec{})
	exec := func(command dsec.Command) error {
		_, err := box.Exec(ctx, command)
		return err
	}
	read := func(path string) error {
		_, err := box.Read(ctx, path)
		return err
	}
	find := func(id string) error {
		_, err := s.Client.Get(ctx, id)
		return err
	}
	failsAs(t, exec(dsec.Command{Script: "true", User: "no-such-user"}), dsec.ErrNotFound, "no-such-user")
	failsAs(t, exec(dsec.Command{Script: "true", Cwd: "/no/such/folder"}), dsec.ErrNotFound, "/no/such/folder")
	failsAs(t, exec(dsec.Command{Script: "true", Argv: []string{"true"}}), dsec.ErrInvalidArgument, "not both")
	failsAs(t, exec(dsec.Command{Script: "true", Timeout: -time.Second}), dsec.ErrInvalidArgument, "timeout")
	failsAs(t, read("/no/such/file"), dsec.ErrNotFound, "/no/such/file")
	failsAs(t, read("/etc"), dsec.ErrInvalidArgument, "/etc")
	failsAs(t, find(""), dsec.ErrInvalidArgument, "no sandbox")
	failsAs(t, find("../x"), dsec.ErrNotFound, "../x")
	failsAs(t, find(strings.Repeat("a", 32)), dsec.ErrNotFound, "no node")
	failsAs(t, find(box.Info.GetNode()+strings.Repeat("a", 24)), dsec.ErrNotFound, "not found")
	prints(t, box, "echo alive", "alive\n")
}

func TestFullNodeIsUnavailableUntilThereIsRoom(t *testing.T) {
	t.Parallel()
	s, ctx := harness.Start(t, harness.Options{Args: []string{"--max-sandboxes", "2"}}), t.Context()
	impatient := harness.Connect(t, dsec.Config{URL: s.URL, Token: s.Token, Retry: -1})

	_, err := impatient.CreateMany(ctx, 3, dsec.Spec{})
	failsAs(t, err, dsec.ErrUnavailable, "--max-sandboxes")
	first := s.Create(t, dsec.Spec{Key: "first"})
	s.Create(t, dsec.Spec{})
	_, err = impatient.Create(ctx, dsec.Spec{})
	failsAs(t, err, dsec.ErrUnavailable, "limit of 2 sandboxes")
	if again := got(impatient.Create(ctx, dsec.Spec{Key: "first"}))(t); again.ID != first.ID {
		t.Error("a full node did not find the sandbox of a key")
	}

	time.AfterFunc(200*time.Millisecond, func() { _ = first.Destroy(ctx) })
	prints(t, s.Create(t, dsec.Spec{}), "echo waited", "waited\n")
}
