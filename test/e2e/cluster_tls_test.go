package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestPlainHTTPBetweenHostsNeedsBothSidesToAgree(t *testing.T) {
	t.Parallel()
	lan := harness.NewNetwork(t)
	host := lan.AddHost(t)
	s := harness.Start(t, harness.Options{Bare: true, Args: []string{"--listen", "0.0.0.0:0"}})
	cluster := s.Cluster()
	cluster.Join = strings.Replace(s.URL, "127.0.0.1", lan.IP, 1)

	plain := harness.Start(t, harness.Options{
		Role: "node", Host: host, Env: []string{"DSEC_TOKEN=" + s.Token},
		Args: []string{"--join", cluster.Join, "--store", cluster.Store, "--no-tls", "--label", "name=plain"},
	})
	if plain.AwaitExit(t) == 0 || !strings.Contains(plain.Log(), "start the server with --no-tls") {
		t.Error("a node joined in the clear")
	}
	s.Restart(t, "--no-tls")
	plain.Restart(t)
	cluster.AwaitNode(t, "plain", "ready")
}

func TestGatewayServesTheOperatorsCertificate(t *testing.T) {
	t.Parallel()
	lan := harness.NewNetwork(t)
	host := lan.AddHost(t)
	certificate, key := filepath.Join(t.TempDir(), "own.pem"), filepath.Join(t.TempDir(), "own.key")
	succeeds(t, harness.WriteCertificate(certificate, key, lan.IP))
	s := harness.Start(t, harness.Options{Bare: true, Args: []string{"--listen", "0.0.0.0:0", "--tls-cert", certificate, "--tls-key", key}})
	url := strings.Replace(s.URL, "http://127.0.0.1", "https://"+lan.IP, 1)

	harness.Start(t, harness.Options{
		Role: "node", Host: host, Env: []string{"DSEC_TOKEN=" + s.Token, "DSEC_CA_FILE=" + certificate},
		Args: []string{"--join", url, "--store", s.Cluster().Store, "--label", "name=far", "--listen", ":7400", "--advertise", host.IP},
	})
	if address := s.Cluster().AwaitNode(t, "far", "ready").GetAddress(); address != host.IP+":7400" {
		t.Errorf("the node is at %s", address)
	}
	for authority, want := range map[string]string{certificate: "name=far", filepath.Join(s.DataDir, "ca.pem"): "unknown authority"} {
		cmd := s.CLI("node", "ls")
		cmd.Env = append(cmd.Env, "DSEC_URL="+url, "DSEC_CA_FILE="+authority)
		if out, _ := cmd.CombinedOutput(); !strings.Contains(string(out), want) {
			t.Errorf("trusting %s, dsec node ls printed %s", authority, out)
		}
	}
}
