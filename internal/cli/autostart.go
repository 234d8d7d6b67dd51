package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

const (
	startTimeout = 2 * time.Minute
	startPoll    = 20 * time.Millisecond
)

// withServer is withClient for the commands that a new user starts with. It starts the default
// server if none is named and none runs.
func withServer(run clientRun) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		err := withClient(run)(cmd, args)
		if !errors.Is(err, errNoLocalServer) {
			return err
		}
		if os.Geteuid() != 0 {
			return errors.New("no server is running here, and starting one needs root: use sudo, or set DSEC_URL and DSEC_TOKEN")
		}
		if err := startLocalServer(cmd); err != nil {
			return fmt.Errorf("start a local server: %w", err)
		}
		return withClient(run)(cmd, args)
	}
}

func startLocalServer(cmd *cobra.Command) error {
	dir := filepath.Dir(dsec.DefaultEnvFile)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	// Of several commands that find no server, the first starts it and the others wait here.
	lock, err := os.OpenFile(filepath.Join(dir, "start.lock"), os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return err
	}
	if localServerAnswers(cmd.Context()) {
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := os.OpenFile(filepath.Join(dir, "server.log"), os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	server := exec.Command(self, "serve", "--data", dir)
	if _, err := os.Stat(defaultConfig); err == nil { // which --data alone would leave unread
		server.Args = append(server.Args, "--config", defaultConfig)
	}
	server.Dir, server.Stdout, server.Stderr = "/", log, log
	server.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := server.Start(); err != nil {
		return err
	}
	if err := awaitLocalServer(cmd.Context(), server, log.Name()); err != nil {
		return err
	}
	cmd.PrintErrf("dsec: started a local server, which logs to %s; `dsec down` ends it\n", log.Name())
	return nil
}

func awaitLocalServer(ctx context.Context, server *exec.Cmd, log string) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	exited := make(chan error, 1)
	go func() { exited <- server.Wait() }()
	for !localServerAnswers(ctx) {
		select {
		case err := <-exited:
			said, _ := os.ReadFile(log)
			return fmt.Errorf("it ended (%w):\n%s", err, bytes.TrimSpace(said[max(0, len(said)-2000):]))
		case <-ctx.Done():
			return fmt.Errorf("it does not answer; see %s: %w", log, ctx.Err())
		case <-time.After(startPoll):
		}
	}
	return nil
}

func localServerAnswers(ctx context.Context) bool {
	_, err := connect(ctx)
	return err == nil
}
