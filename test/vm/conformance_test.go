package vm

import (
	"testing"

	"github.com/dsec-sandbox/dsec/internal/backend/backendtest"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestMicroVMConforms(t *testing.T) {
	s := harness.Shared(t)
	backendtest.Run(t, backendtest.Target{Config: dsec.Config{URL: s.URL, Token: s.Token}, Spec: micro})
}
