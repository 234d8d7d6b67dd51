package confine

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/dsec-sandbox/dsec/internal/agent"
	"github.com/dsec-sandbox/dsec/internal/backend/container/thread"
)

// Host starts commands from one thread that already has a command's restrictions, each in a new cgroup.
type Host struct {
	spawning *thread.Pool
	cgroup   int // the folder of the commands' parent cgroup
	oomFile  int // has a line "oom_kill N" for the whole sandbox
	started  int

	functions bool
	home      []int // the namespaces to return to from a function's

	mu        sync.Mutex // guards lingering
	lingering []string   // closed groups that still had processes, the longest unchecked first
}

// NewHost takes over the descriptors of the v2 cgroup beneath which commands run, and of the file
// that counts its OOM kills. tasks are the files of any v1 cgroups that commands must be in.
func NewHost(options Options, cgroup, oomFile int, tasks []*os.File) (*Host, error) {
	spawning, err := thread.Start(1, func() error { return restrict(options, tasks) })
	if err != nil {
		return nil, err
	}
	return &Host{spawning: spawning, cgroup: cgroup, oomFile: oomFile, functions: options.Functions}, nil
}

// NewUnconfinedHost is like NewHost, but its commands have all the rights of this process. It is for
// a sandbox that is a whole machine.
func NewUnconfinedHost(cgroup, oomFile int) (*Host, error) {
	spawning, err := thread.Start(1, func() error { return nil })
	return &Host{spawning: spawning, cgroup: cgroup, oomFile: oomFile}, err
}

// Start implements agent.Host.
func (h *Host) Start(cmd *agent.Command) (int, agent.Group, error) {
	h.started++
	g := &group{host: h, name: strconv.Itoa(h.started)}
	var err error
	if g.earlierKills, err = g.OOMKills(); err != nil {
		return 0, nil, err
	}
	if err := unix.Mkdirat(h.cgroup, g.name, 0o755); err != nil {
		return 0, nil, fmt.Errorf("make a cgroup for the command: %w", err)
	}
	dir, err := unix.Openat(h.cgroup, g.name, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		g.Close()
		return 0, nil, fmt.Errorf("open the command's cgroup: %w", err)
	}
	defer unix.Close(dir)
	attr := &syscall.ProcAttr{Dir: cmd.Dir, Env: cmd.Env, Files: cmd.Files, Sys: &syscall.SysProcAttr{
		Credential:  &syscall.Credential{Uid: cmd.UID, Gid: cmd.GID, Groups: cmd.Groups},
		Setsid:      true,
		Setctty:     cmd.Terminal,
		UseCgroupFD: true,
		CgroupFD:    dir,
	}}
	var pid int
	if err := h.spawning.Do(func() error {
		return inScene(cmd.Scene, h.home, func() (err error) {
			pid, err = syscall.ForkExec(cmd.Path, cmd.Argv, attr)
			return err
		})
	}); err != nil {
		g.Close()
		return 0, nil, err
	}
	return pid, g, nil
}

type group struct {
	host         *Host
	name         string
	earlierKills uint64
}

func (g *group) PIDs() ([]int, error) {
	fd, err := unix.Openat(g.host.cgroup, g.name+"/cgroup.procs", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("list the command's processes: %w", err)
	}
	defer unix.Close(fd)
	text, err := readAll(fd)
	var pids []int
	for word := range strings.FieldsSeq(text) {
		if pid, _ := strconv.Atoi(word); pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

func (g *group) Kill() error { return WriteAt(g.host.cgroup, g.name+"/cgroup.kill", "1") }

func (g *group) OOMKills() (uint64, error) {
	text, err := readAll(g.host.oomFile)
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(text, "\noom_kill ")
	count, _, _ := strings.Cut(rest, "\n")
	kills, err := strconv.ParseUint(count, 10, 64)
	return kills - g.earlierKills, err
}

// Close also retries two lingering groups, which is more than it can add.
func (g *group) Close() {
	h := g.host
	h.mu.Lock()
	defer h.mu.Unlock()
	due := min(2, len(h.lingering))
	names := append([]string{g.name}, h.lingering[:due]...)
	h.lingering = h.lingering[due:]
	for _, name := range names {
		if errors.Is(unix.Unlinkat(h.cgroup, name, unix.AT_REMOVEDIR), unix.EBUSY) {
			h.lingering = append(h.lingering, name)
		}
	}
}

func readAll(fd int) (string, error) {
	var chunk [512]byte
	var text []byte
	for {
		n, err := unix.Pread(fd, chunk[:], int64(len(text)))
		if err != nil {
			return "", os.NewSyscallError("read a cgroup file", err)
		}
		if text = append(text, chunk[:n]...); n == 0 {
			return string(text), nil
		}
	}
}
