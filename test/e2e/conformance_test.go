package e2e

import (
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
