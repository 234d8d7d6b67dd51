package e2e

import (
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

// A process that is outside its own root can climb as far as the mounts go.
func TestClimbingOutOfAChrootEndsAtTheSandboxesRoot(t *testing.T) {
	t.Parallel()
	prints(t, harness.Shared(t).Create(t, dsec.Spec{}), `touch /marker; python3 -c '
import os
os.chdir("/usr"); os.chroot("/tmp")
assert not os.path.exists("/marker")
for _ in range(20): os.chdir("..")
os.chroot(".")
print(os.path.exists("/marker"), os.path.exists("/dsec-agent"))'`, "True False\n")
}
