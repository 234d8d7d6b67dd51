package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestServerReadsItsConfigFile(t *testing.T) {
	t.Parallel()
	config := filepath.Join(t.TempDir(), "config.yaml")
	succeeds(t, os.WriteFile(config, []byte("max-sandboxes: 7\nlabel:\n  rack: r1\nlog-format: json\n"), 0o600))
	s := harness.Start(t, harness.Options{Bare: true, Args: []string{"--config", config}})
	if n := got(s.Client.Nodes(t.Context()))(t)[0]; n.GetMaxSandboxes() != 7 || n.GetLabels()["rack"] != "r1" || !strings.HasPrefix(s.Log(), "{") {
		t.Errorf("the node is %v", n)
	}

	data := "data: " + t.TempDir() + "\n"
	for text, want := range map[string]string{
		"\nlisen: x":             "config.yaml:2: lisen: unknown key",
		"\n\nnode-grace: 1ms":    "config.yaml:3: node-grace: --node-grace must be at least 1s",
		"log-level: chatty":      "config.yaml:1: log-level: ",
		data + "listen: nowhere": "config.yaml:2: listen: ",
		data + "listen: " + strings.TrimPrefix(s.URL, "http://"): "address already in use",
		"data: " + s.DataDir: "already uses the data folder",
	} {
		succeeds(t, os.WriteFile(config, []byte(text), 0o600))
		if out, err := s.CLI("serve", "--config", config).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%q: got %v: %s, want %q", text, err, out, want)
		}
	}
}

func TestStoppedServerKeepsSandboxesAndRotatesARevokedToken(t *testing.T) {
	t.Parallel()
	s, ctx := harness.Start(t, harness.Options{}), t.Context()
	box := got(s.Client.Create(ctx, dsec.Spec{}))(t)
	harness.Run(t, box, "sleep 3600 >/dev/null 2>&1 & echo $! >/pid")
	succeeds(t, syscall.Kill(s.PID(), syscall.SIGTERM))
	if status := s.AwaitExit(t); status != 0 {
		t.Errorf("the server exited with %d", status)
	}
	s.Restart(t)
	harness.Run(t, box, "kill -0 $(cat /pid)")

	succeeds(t, s.Client.RevokeToken(ctx, s.Token))
	s.Restart(t)
	_, err := s.Client.Get(ctx, box.ID)
	failsAs(t, err, dsec.ErrPermissionDenied, "revoked")
	got(harness.Connect(t, got(dsec.ReadConfig(filepath.Join(s.DataDir, "client.env")))(t)).Get(ctx, box.ID))(t)
}
