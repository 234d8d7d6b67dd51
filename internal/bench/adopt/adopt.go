// Package adopt measures how long a killed server takes to have its sandboxes back.
package adopt

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dsec-sandbox/dsec/internal/bench"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

const width = 8

// Run creates count sandboxes, gives each a shell with some state, kills the server and starts it again.
func Run(ctx context.Context, env bench.Env, count int) (_ *bench.Report, err error) {
	server, err := env.StartWithBase(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()

	env.Sayf("creating %d sandboxes", count)
	began := time.Now()
	boxes, err := server.Client.CreateMany(ctx, count, dsec.Spec{})
	if err != nil {
		return nil, err
	}
	creating := time.Since(began)

	shells := make([]*dsec.Shell, count)
	err = bench.Parallel(ctx, count, width, func(ctx context.Context, i int) (err error) {
		if shells[i], err = boxes[i].Shell(ctx, dsec.ShellOptions{}); err != nil {
			return err
		}
		return bench.Succeeded(shells[i].Run(ctx, dsec.Script(fmt.Sprint("MARK=", i))))
	})
	if err != nil {
		return nil, err
	}

	env.Sayf("killing the server")
	server.Kill()
	began = time.Now()
	if err := server.Restart(ctx); err != nil {
		return nil, err
	}
	running, err := server.Client.List(ctx, dsec.Filter{State: "running"})
	if err != nil {
		return nil, err
	}
	adopting := time.Since(began)
	if len(running) != count {
		return nil, fmt.Errorf("%d of %d sandboxes are running after the restart", len(running), count)
	}
	err = bench.Parallel(ctx, count, width, func(ctx context.Context, i int) error {
		return bench.Succeeded(shells[i].Run(ctx, dsec.Script(fmt.Sprintf(`[ "$MARK" = %d ]`, i))))
	})
	if err != nil {
		return nil, fmt.Errorf("a shell lost its state: %w", err)
	}

	report := new(bench.Report)
	report.Add(fmt.Sprint("create ", count), creating.Seconds(), "s")
	report.Add("start the server and adopt them", adopting.Seconds(), "s")
	report.Add("the same, until every shell has answered", time.Since(began).Seconds(), "s")
	report.AtMost("adopt / create", adopting.Seconds()/creating.Seconds(), "x", 1)
	report.Notef("The server was killed with SIGKILL. Each sandbox had a shell, which kept its variables.")
	return report, nil
}
