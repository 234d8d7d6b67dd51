package bench

import (
	"os"
	"strconv"
	"strings"
)

// MemoryHeld returns the bytes that the whole machine holds, kernel objects included. Only the cache
// of files is left out.
func MemoryHeld() int64 {
	held := Meminfo("MemTotal") - Meminfo("MemFree", "Active(file)", "Inactive(file)")
	// Each core keeps free pages of its own, up to hundreds of MiB, which MemFree leaves out.
	zones, _ := os.ReadFile("/proc/zoneinfo") // Linux always has it
	for line := range strings.Lines(string(zones)) {
		if count, ok := strings.CutPrefix(strings.TrimSpace(line), "count:"); ok {
			pages, _ := strconv.ParseInt(strings.TrimSpace(count), 10, 64)
			held -= pages * int64(os.Getpagesize())
		}
	}
	return held
}
