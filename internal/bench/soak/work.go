package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dsec-sandbox/dsec/internal/bench"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

// works are done by turns. Each gets a name that no other piece of work has.
var works = []struct {
	name string
	do   func(ctx context.Context, client *dsec.Client, name string) error
}{
	{"a rollout", inSandbox(rollout)},
	{"files", inSandbox(moveFiles)},
	{"a pause", inSandbox(pause)},
	{"a fork", inSandbox(fork)},
	{"misbehaviour", inSandbox(misbehave)},
	{"an abandoned sandbox", abandon},
	{"function calls", call},
	{"misbehaving calls", miscall},
}

func inSandbox(do func(context.Context, *dsec.Sandbox) error) func(context.Context, *dsec.Client, string) error {
	return func(ctx context.Context, client *dsec.Client, name string) error {
		box, err := client.Create(ctx, dsec.Spec{Job: name, Key: name, MemoryMB: 64})
		if err != nil {
			return err
		}
		return errors.Join(do(ctx, box), box.Destroy(ctx))
	}
}

func rollout(ctx context.Context, box *dsec.Sandbox) error {
	shell, err := box.Shell(ctx, dsec.ShellOptions{})
	if err != nil {
		return err
	}
	for _, script := range []string{"cd /tmp", "seq 2000", "echo 42 >answer"} {
		if err := bench.Succeeded(shell.Run(ctx, dsec.Script(script))); err != nil {
			return err
		}
	}
	grade, err := box.Grade(ctx, dsec.Script("grep -x 42 /tmp/answer"), dsec.GradeOptions{Carry: []string{"/tmp/answer"}})
	if err != nil {
		return err
	}
	return bench.Succeeded(grade.Result, nil)
}

func moveFiles(ctx context.Context, box *dsec.Sandbox) error {
	data := bytes.Repeat([]byte(box.ID), 4096)
	if err := box.Write(ctx, "/data/file", data); err != nil {
		return err
	}
	back, err := box.Read(ctx, "/data/file")
	if err == nil && !bytes.Equal(back, data) {
		return errors.New("a file came back changed")
	}
	return err
}

func pause(ctx context.Context, box *dsec.Sandbox) error {
	process, err := box.Start(ctx, dsec.Command{Script: "read -r word && [ $word = go ]", OpenStdin: true})
	if err != nil {
		return err
	}
	if err := errors.Join(box.Pause(ctx), process.Send(ctx, []byte("go\n"))); err != nil {
		return err
	}
	return bench.Succeeded(process.Wait(ctx))
}

func fork(ctx context.Context, box *dsec.Sandbox) error {
	if err := box.Write(ctx, "/parent", []byte(box.ID)); err != nil {
		return err
	}
	forks, err := box.Fork(ctx, 2)
	for _, fork := range forks {
		err = errors.Join(err, bench.Succeeded(fork.Exec(ctx, dsec.Argv("grep", box.ID, "/parent"))), fork.Destroy(ctx))
	}
	return err
}

func misbehave(ctx context.Context, box *dsec.Sandbox) error {
	for outcome, command := range map[dsec.Outcome]dsec.Command{
		dsec.TimedOut: {Script: "sleep 600 & sleep 600", Timeout: 20 * time.Millisecond},
		dsec.OOM:      {Script: "dd if=/dev/zero of=/dev/null count=1 iflag=fullblock bs=128M"},
		dsec.Exited:   {Script: "setsid sleep 600 &"},
	} {
		if r, err := box.Exec(ctx, command); err != nil {
			return err
		} else if r.Outcome != outcome {
			return fmt.Errorf("%q ended as %s, not %s", command.Script, r.Outcome, outcome)
		}
	}
	return nil
}

func abandon(ctx context.Context, client *dsec.Client, name string) error {
	_, err := client.Create(ctx, dsec.Spec{Job: name, IdleTimeout: 200 * time.Millisecond})
	return err
}

func call(ctx context.Context, client *dsec.Client, name string) error {
	results, err := client.CallMany(ctx, dsec.Function{Language: "python", Code: "print(input())"}, slices.Repeat([][]byte{[]byte(name)}, 8))
	for _, r := range results {
		if string(r.Stdout) != name+"\n" {
			return fmt.Errorf("a call printed %q, not %s", r.Text(), name)
		}
	}
	return err
}

func miscall(ctx context.Context, client *dsec.Client, _ string) error {
	for outcome, f := range map[dsec.Outcome]dsec.Function{
		dsec.TimedOut: {Language: "python", Code: "while True: pass", Timeout: 20 * time.Millisecond},
		dsec.Exited:   {Language: "bash", Code: "seq 9999 >/tmp/litter; setsid sleep 600 &"},
	} {
		if r, err := client.Call(ctx, f, nil); err != nil {
			return err
		} else if r.Outcome != outcome {
			return fmt.Errorf("%q ended as %s, not %s", f.Code, r.Outcome, outcome)
		}
	}
	return nil
}
