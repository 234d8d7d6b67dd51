package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestReplayRepeatsEveryKindOfCall(t *testing.T) {
	s, ctx := harness.Shared(t), t.Context()
	secrets := map[string]string{"API_TOKEN": "correct horse"}
	box := s.Create(t, dsec.Spec{Workdir: "/tmp", Env: map[string]string{"A": "1"}, SecretEnv: secrets})
	folder := t.TempDir()
	succeeds(t, os.WriteFile(filepath.Join(folder, "f"), []byte("up\n"), 0o644))
	succeeds(t, box.Upload(ctx, folder, "in"))
	succeeds(t, box.Write(ctx, "run", []byte("#!/bin/sh\necho $A $API_TOKEN"), dsec.WithMode(0o755)))
	succeeds(t, box.Mkdir(ctx, "d/e"))
	succeeds(t, box.Move(ctx, "in/f", "d/f"))
	succeeds(t, box.Remove(ctx, "in", dsec.Recursive()))
	failsAs(t, box.Remove(ctx, "in"), dsec.ErrNotFound, "in")
	prints(t, box, "./run; cat d/f; ls", "1 correct horse\nup\nd\nrun\n")
	_, err := box.Exec(ctx, dsec.Command{Script: "true", User: "nemo"})
	failsAs(t, err, dsec.ErrNotFound, "nemo")
	shell := got(box.Shell(ctx, dsec.ShellOptions{}))(t)
	got(shell.Run(ctx, dsec.Script("cd d")))(t)
	got(shell.Run(ctx, dsec.Script("pwd; (exit 3)")))(t)
	succeeds(t, shell.Close(ctx))
	upper := got(box.Start(ctx, dsec.Command{Script: "tr a-z A-Z", OpenStdin: true}))(t)
	sleeper := got(box.Start(ctx, dsec.Argv("sleep", "1000")))(t)
	succeeds(t, upper.Send(ctx, []byte("hello")))
	succeeds(t, upper.CloseStdin(ctx))
	succeeds(t, sleeper.Kill(ctx))
	got(upper.Wait(ctx))(t)
	got(sleeper.Wait(ctx))(t)
	succeeds(t, box.Destroy(ctx))

	replay := got(s.Client.Replay(ctx, entriesOf(t, box), dsec.ReplayOptions{SecretEnv: secrets}))(t)
	succeeds(t, replay.Sandbox.Destroy(ctx))
	if replay.Differs() || len(replay.Steps) != 6 {
		t.Fatalf("want 6 steps as they were, got %+v", replay.Steps)
	}

	replay = got(s.Client.Replay(ctx, entriesOf(t, box), dsec.ReplayOptions{Steps: 1}))(t)
	succeeds(t, replay.Sandbox.Destroy(ctx))
	const want = "[{the secret API_TOKEN was given no value  }] [{stdout, line 1 1 [secret]\n 1\n}]"
	if len(replay.Steps) != 2 || fmt.Sprint(replay.Steps[0].Differences, replay.Steps[1].Differences) != want {
		t.Fatalf("without the secret, got %+v", replay.Steps)
	}
}

func TestReplayCommandShowsWhereResultsDiffer(t *testing.T) {
	s := harness.Shared(t)
	box := s.Create(t, dsec.Spec{})
	for _, script := range []string{"echo 1 >> /n", "echo 2 >> /n", "echo same; cat /proc/sys/kernel/random/uuid", "echo 4 >> /n"} {
		harness.Run(t, box, script)
	}

	all := s.CLI("replay", box.ID)
	out, _ := all.CombinedOutput()
	if text := string(out); all.ProcessState.ExitCode() != 1 || strings.Count(text, "DIFFERS") != 1 ||
		!strings.Contains(text, "step 3     DIFFERS") || !strings.Contains(text, "stdout, line 2") {
		t.Fatalf("%s:\n%s", all.ProcessState, out)
	}

	part := s.CLI("replay", "-", "--steps", "2", "--keep")
	part.Stdin = bytes.NewReader(got(s.CLI("log", box.ID, "--json").Output())(t))
	_, id, _ := strings.Cut(string(got(part.Output())(t)), "kept ")
	kept := s.Client.Sandbox(strings.TrimSpace(id))
	prints(t, kept, "cat /n", "1\n2\n")
	succeeds(t, kept.Destroy(t.Context()))
	if left := got(s.Client.List(t.Context(), dsec.Filter{Labels: map[string]string{"replay_of": box.ID}}))(t); len(left) > 0 {
		t.Errorf("%d replays were left running", len(left))
	}
}
