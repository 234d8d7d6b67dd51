package e2e

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/dsec-sandbox/dsec/internal/backend/backendtest"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestConformance(t *testing.T) {
	s := harness.Shared(t)
	backendtest.Run(t, backendtest.Target{
		Config: dsec.Config{URL: s.URL, Token: s.Token},
		Spec:   dsec.Spec{Backend: "container"},
	})
}

func TestLimitOnOpenFiles(t *testing.T) {
	var node syscall.Rlimit
	succeeds(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &node))
	box := harness.Shared(t).Create(t, dsec.Spec{})
	r := got(box.Exec(t.Context(), dsec.Script("ulimit -Sn; ulimit -Hn")))(t)
	if want := fmt.Sprintf("%d\n%d\n", min(node.Max, 65536), node.Max); string(r.Stdout) != want {
		t.Errorf("the soft and hard limits are %q, want %q", r.Stdout, want)
	}
}
