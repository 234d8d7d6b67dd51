package soak

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/dsec-sandbox/dsec/internal/bench"
)

const (
	memory = iota
	descriptors
	threads
	disk
	files
)

var gauges = [...]struct{ name, unit string }{
	memory: {"memory", "MiB"}, descriptors: {"descriptors", ""}, threads: {"threads", ""}, disk: {"disk", "MiB"}, files: {"files", ""},
}

// reading is what a server holds at one moment. Processes and files that go while it is taken count as nothing.
type reading [len(gauges)]float64

func (r reading) String() string {
	var parts []string
	for i, gauge := range gauges {
		parts = append(parts, strings.TrimSpace(fmt.Sprintf("%s %.0f %s", gauge.name, r[i], gauge.unit)))
	}
	return strings.Join(parts, ", ")
}

func read(server *bench.Server) (r reading) {
	r.addProcess(strconv.Itoa(server.PID()))
	_ = filepath.WalkDir(server.DataDir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil
		}
		if info, err := entry.Info(); err == nil {
			r[disk] += float64(info.Sys().(*syscall.Stat_t).Blocks) * 512 / (1 << 20)
			r[files]++
		}
		return nil
	})
	return r
}

// addProcess adds a process and its descendants.
func (r *reading) addProcess(pid string) {
	status, _ := os.ReadFile("/proc/" + pid + "/status")
	if _, rest, ok := strings.Cut(string(status), "\nRssAnon:"); ok {
		kib, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
		r[memory] += kib / 1024
	}
	open, _ := os.ReadDir("/proc/" + pid + "/fd")
	r[descriptors] += float64(len(open))
	tasks, _ := filepath.Glob("/proc/" + pid + "/task/*")
	r[threads] += float64(len(tasks))
	for _, task := range tasks {
		children, _ := os.ReadFile(task + "/children")
		for child := range strings.FieldsSeq(string(children)) {
			r.addProcess(child)
		}
	}
}
