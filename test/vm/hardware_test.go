package vm

import (
	"fmt"
	"path/filepath"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

func TestDiskIsLimited(t *testing.T) {
	long(t)
	s := harness.Shared(t)
	box := s.Create(t, with(micro, func(s *dsec.Spec) { s.DiskMB = 32 }))
	prints(t, box, "head -c 64M /dev/zero 2>&1 >/big | grep -o 'No space'; rm /big; head -c 16M /dev/zero >/small && echo fits", "No space\nfits")
	_, err := s.Client.Create(t.Context(), with(micro, func(s *dsec.Spec) { s.DiskMB = 1 }))
	refused(t, err, dsec.ErrUnsupported, "disk_mb")
}

func TestMoreLayersThanSlots(t *testing.T) {
	long(t)
	s, spec := harness.Shared(t), micro
	for i := range 15 {
		spec.Layers = append(spec.Layers, makeLayer(t, s, fmt.Sprint("tall", i), map[string]string{"top": fmt.Sprint(i), fmt.Sprint("each/", i): ""}))
	}
	box := s.Create(t, spec)
	must(t, box.Pause(t.Context()))
	prints(t, box, "ls /each | wc -l; cat /top", "15\n14")
}

func TestWithoutDAXOrTemplates(t *testing.T) {
	long(t)
	s := harness.Start(t, harness.Options{Args: emulated(t, "--vm-dax=false", "--vm-templates=false")})
	box := s.Create(t, micro)
	prints(t, box, "grep -c pmem /proc/partitions; echo kept >/dev/shm/file", "0")
	prints(t, fork(t, box, 1)[0], "cat /dev/shm/file", "kept")
	if templates, _ := filepath.Glob(s.DataDir + "/vm/shelf/*"); len(templates) > 0 {
		t.Errorf("the node kept %q", templates)
	}
}
