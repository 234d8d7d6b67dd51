// Package spawner is the process that starts blanks.
//
// The node cannot do that itself at a fair cost: a process in a new user namespace starts as a full
// copy of its parent's memory map and mounts. The spawner has little of either. It ends with the node.
//
// A request is the blank's OOM score adjustment, with its link and its cgroup as files. The reply is
// its process id, with a pidfd.
package spawner

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/dsec-sandbox/dsec/internal/backend/container/confine"
	"github.com/dsec-sandbox/dsec/internal/backend/container/link"
)

// Mode is the argument that makes the agent's program a spawner. The next is any existing folder.
const Mode = "spawner"

// A sandbox's user and group ids from 0 are these on the host, in a range that neither systemd nor
// useradd hands out. All sandboxes have the same range, so that a layer is idmapped only once.
const (
	FirstID = 0x7000_0000
	IDCount = 0x0f00_0000
)

const linkFD = 3

// blankEnv keeps the Go runtime of each agent small.
var blankEnv = []string{"GOMAXPROCS=1", "GODEBUG=containermaxprocs=0,updatemaxprocs=0,decoratemappings=0"}

// Main serves the node until that goes away. It must run in mount and network namespaces of its own.
func Main(scratch string) error {
	runtime.LockOSThread() // the timer slack is a thread's
	unix.CloseOnExec(linkFD)
	node := link.New(linkFD)
	// With this slack, the runtime's monitor thread wakes a few times as an agent starts, not dozens.
	const timerSlack = 5_000_000 // nanoseconds
	err := errors.Join(reapAutomatically(), unix.Prctl(unix.PR_SET_TIMERSLACK, timerSlack, 0, 0, 0), enterRoot(scratch))
	if replyErr := node.Reply(link.Message{}, err); err != nil || replyErr != nil {
		return errors.Join(err, replyErr)
	}
	for {
		request, err := node.Receive()
		if err != nil {
			return err
		}
		reply, err := spawn(request)
		request.Close()
		err = node.Reply(reply, err)
		reply.Close()
		if err != nil {
			return err
		}
	}
}

func spawn(request link.Message) (link.Message, error) {
	ids := []syscall.SysProcIDMap{{ContainerID: 0, HostID: FirstID, Size: IDCount}}
	pidfd := -1
	pid, err := syscall.ForkExec(program, []string{"dsec-agent", confine.Mode}, &syscall.ProcAttr{
		Env:   blankEnv,
		Files: []uintptr{0, 1, 2, request.Files[0].Fd()},
		Sys: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWUTS |
				unix.CLONE_NEWIPC | unix.CLONE_NEWNET,
			UidMappings: ids, GidMappings: ids, GidMappingsEnableSetgroups: true,
			Credential:  &syscall.Credential{},
			Setsid:      true,
			UseCgroupFD: true, CgroupFD: int(request.Files[1].Fd()),
			PidFD: &pidfd,
		},
	})
	if errors.Is(err, unix.ENOSPC) {
		return link.Message{}, errors.New("the host allows no more namespaces; raise the limits in /proc/sys/user")
	}
	if err != nil {
		return link.Message{}, fmt.Errorf("start a process in new namespaces: %w", err)
	}
	_ = unix.SetNonblock(pidfd, true) // so that the node can wait on it without a thread
	// Lowering the score may be refused, and the blank then keeps the node's.
	_ = os.WriteFile("/proc/"+strconv.Itoa(pid)+"/oom_score_adj", []byte(request.Fields[0]), 0)
	return link.Message{Fields: []string{strconv.Itoa(pid)}, Files: []*os.File{os.NewFile(uintptr(pidfd), "pidfd")}}, nil
}
