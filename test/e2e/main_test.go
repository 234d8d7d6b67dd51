// Package e2e tests the real binaries through the Go SDK, with one file for each topic.
package e2e

import (
	"testing"

	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
