package upper

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Unlinked returns the disk space of deleted files that these processes hold open or mapped.
func Unlinked(pids []int) (size int64) {
	seen := map[uint64]bool{}
	count := func(path string) {
		var stat unix.Stat_t
		var fs unix.Statfs_t
		if unix.Stat(path, &stat) == nil && stat.Nlink == 0 && !seen[stat.Ino] &&
			unix.Statfs(path, &fs) == nil && fs.Type == unix.OVERLAYFS_SUPER_MAGIC {
			seen[stat.Ino] = true
			size += stat.Blocks * 512
		}
	}
	for _, pid := range pids { // any of which may have ended
		proc := "/proc/" + strconv.Itoa(pid)
		fds, _ := os.ReadDir(proc + "/fd")
		for _, fd := range fds {
			count(proc + "/fd/" + fd.Name())
		}
		maps, _ := os.ReadFile(proc + "/maps")
		for line := range strings.Lines(string(maps)) {
			if addresses, _, _ := strings.Cut(line, " "); strings.HasSuffix(line, " (deleted)\n") {
				from, to, _ := strings.Cut(addresses, "-")
				count(proc + "/map_files/" + strings.TrimLeft(from, "0") + "-" + strings.TrimLeft(to, "0"))
			}
		}
	}
	return size
}

// Written returns how many bytes these processes, and the children that they have waited for, have
// written to disks.
func Written(pids []int) (bytes int64) {
	for _, pid := range pids {
		text, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/io") // it may have ended
		_, rest, _ := strings.Cut(string(text), "\nwrite_bytes: ")
		number, _, _ := strings.Cut(rest, "\n")
		n, _ := strconv.ParseInt(number, 10, 64)
		bytes += n
	}
	return bytes
}
