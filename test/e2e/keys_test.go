package e2e

import (
	"context"
	"strings"
	"sync"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestKeyedCreateMakesOneSandbox(t *testing.T) {
	t.Parallel()
	s, ctx := harness.Shared(t), t.Context()
	spec := dsec.Spec{Key: t.Name(), Job: t.Name()}
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if _, err := s.Client.Create(ctx, spec); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	first := s.Create(t, spec)
	if all := got(s.Client.List(ctx, dsec.Filter{Job: t.Name()}))(t); len(all) != 1 || all[0].ID != first.ID {
		t.Fatalf("nine creates with one key made %d sandboxes", len(all))
	}

	other := spec
	other.MemoryMB = 77
	_, err := s.Client.Create(ctx, other)
	failsAs(t, err, dsec.ErrInvalidArgument, "different request")

	succeeds(t, first.Destroy(ctx))
	if s.Create(t, other).ID == first.ID {
		t.Error("the key outlived its sandbox")
	}
}

func TestKeyedCommandRunsOnce(t *testing.T) {
	t.Parallel()
	box, ctx := harness.Shared(t).Create(t, dsec.Spec{}), t.Context()
	shell := got(box.Shell(ctx, dsec.ShellOptions{Key: "shell"}))(t)
	if again := got(box.Shell(ctx, dsec.ShellOptions{Key: "shell"}))(t); again.ID != shell.ID {
		t.Errorf("one key opened the shells %s and %s", shell.ID, again.ID)
	}
	for name, run := range map[string]func(context.Context, dsec.Command) (*dsec.Result, error){"exec": box.Exec, "run": shell.Run} {
		command := dsec.Command{Key: name, Script: strings.ReplaceAll(
			"echo x >>/F; until [ -e /F.go ]; do sleep 0.02; done; wc -l </F; echo $RANDOM$RANDOM >&2; (exit 3)", "F", "tmp/"+name)}

		// The first caller leaves while the command runs, and the second joins it.
		leaving, leave := context.WithCancel(ctx)
		go func() { _, _ = run(leaving, command) }()
		awaitFile(t, box, "/tmp/"+name)
		leave()
		go func() { _ = box.Write(ctx, "/tmp/"+name+".go", nil) }()
		joined := got(run(ctx, command))(t)
		repeated := got(run(ctx, command))(t)
		if string(joined.Stdout) != "1\n" || joined.ExitCode != 3 || repeated.Text() != joined.Text() || repeated.Duration != joined.Duration {
			t.Errorf("%s: joining gave %+v, and repeating %+v", name, joined, repeated)
		}

		command.Script = "true"
		_, err := run(ctx, command)
		failsAs(t, err, dsec.ErrInvalidArgument, "different request")
	}
}

func TestKeyedFileChangeIsMadeOnce(t *testing.T) {
	t.Parallel()
	box, ctx := harness.Shared(t).Create(t, dsec.Spec{}), t.Context()
	for range 2 {
		succeeds(t, box.Write(ctx, "/a", []byte("first"), dsec.WithKey("write")))
		succeeds(t, box.Move(ctx, "/a", "/b", dsec.WithKey("move")))
	}
	prints(t, box, "cat /b; ls /a 2>/dev/null; true", "first")
	failsAs(t, box.Write(ctx, "/a", []byte("other"), dsec.WithKey("write")), dsec.ErrInvalidArgument, "different request")
}

func TestReattachFromAnOffset(t *testing.T) {
	t.Parallel()
	box, ctx := harness.Shared(t).Create(t, dsec.Spec{}), t.Context()
	process := got(box.Start(ctx, dsec.Command{Script: "printf abcdef; printf XYZ >&2; read -r line; printf $line; exit 4", OpenStdin: true}))(t)
	read := func(when string) {
		text := map[bool]string{}
		for chunk, err := range box.Process(process.ID).Output(ctx, dsec.Offsets{Stdout: 2, Stderr: 1}) {
			succeeds(t, err)
			if text[chunk.Stderr] += string(chunk.Data); text[false] == "cdef" && !chunk.Stderr && chunk.Result == nil {
				succeeds(t, process.Send(ctx, []byte("gh\n")))
			}
			if chunk.Result != nil && chunk.Result.ExitCode != 4 {
				t.Errorf("%s: the result is %+v", when, chunk.Result)
			}
		}
		if text[false] != "cdefgh" || text[true] != "YZ" {
			t.Errorf("%s: stdout %q, stderr %q", when, text[false], text[true])
		}
	}
	read("while it runs")
	read("after it has exited")
}
