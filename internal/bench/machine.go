package bench

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// Machine describes this machine in one line.
func Machine() string {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	return fmt.Sprintf("%d cores, %.0f GiB, Linux %s, %s", runtime.NumCPU(),
		float64(Meminfo("MemTotal"))/(1<<30), strings.TrimSpace(string(release)), runtime.GOARCH)
}

// Meminfo returns the sum of some lines of /proc/meminfo, in bytes.
func Meminfo(names ...string) (bytes int64) {
	text, _ := os.ReadFile("/proc/meminfo") // Linux always has it
	for _, name := range names {
		if _, rest, ok := strings.Cut("\n"+string(text), "\n"+name+":"); ok {
			kib, _ := strconv.ParseInt(strings.Fields(rest)[0], 10, 64)
			bytes += kib << 10
		}
	}
	return bytes
}

// CPUTimes is how the whole machine's cores have spent their time.
type CPUTimes struct {
	Busy, Idle time.Duration
	// Stolen is what a hypervisor gave to other machines.
	Stolen time.Duration
}

// ReadCPUTimes returns the times since boot.
func ReadCPUTimes() CPUTimes {
	ticks := func(n int64) time.Duration { return time.Duration(n) * 10 * time.Millisecond }
	text, _ := os.ReadFile("/proc/stat") // Linux always has it
	var user, nice, system, idle, iowait, irq, softirq, steal int64
	_, _ = fmt.Sscanf(string(text), "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal)
	return CPUTimes{Busy: ticks(user + nice + system + irq + softirq), Idle: ticks(idle + iowait), Stolen: ticks(steal)}
}

// Since returns the times between an earlier reading and t.
func (t CPUTimes) Since(earlier CPUTimes) CPUTimes {
	return CPUTimes{t.Busy - earlier.Busy, t.Idle - earlier.Idle, t.Stolen - earlier.Stolen}
}

// StolenShare is the part of the time, from 0 to 1, that was stolen.
func (t CPUTimes) StolenShare() float64 {
	return float64(t.Stolen) / float64(max(t.Busy+t.Idle+t.Stolen, 1))
}

// Steady runs a round again, up to twice, while over 5% of the CPU time is stolen during it. It
// returns the last round's result.
func Steady[T any](round func() (T, error)) (result T, err error) {
	for range 3 {
		before := ReadCPUTimes()
		if result, err = round(); err != nil || ReadCPUTimes().Since(before).StolenShare() <= 0.05 {
			break
		}
	}
	return result, err
}
