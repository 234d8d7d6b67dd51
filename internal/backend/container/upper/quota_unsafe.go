package upper

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/quota.h, linux/dqblk_xfs.h and linux/fs.h.
const (
	getQuota, setQuota, getState = 0x800007, 0x800008, 'X'<<8 + 5
	projectQuota                 = 2
	projectsEnforced             = 1 << 5
	validLimits                  = 1 | 4 // of blocks and of inodes
	getAttributes, setAttributes = 0x801c581f, 0x401c5820
	inheritProject               = 0x200
)

type quota struct { // struct if_dqblk
	hardKiB, softKiB, usedBytes, hardInodes, softInodes, usedInodes, _, _ uint64
	valid                                                                 uint32
}

type attributes struct { // struct fsxattr
	flags, _, _, project, _ uint32
	_                       [8]byte
}

// Quotas are a filesystem's project quotas. A sandbox cannot leave its project, since only the
// host's user namespace may change one.
type Quotas struct{ dir *os.File }

// OpenQuotas returns the project quotas of dir's filesystem, or nil if it does not enforce any.
func OpenQuotas(dir string) *Quotas {
	file, err := os.Open(dir)
	if err != nil {
		return nil
	}
	q := &Quotas{file}
	var state struct { // struct fs_quota_stat
		version int8
		flags   uint16
		_       [16]uint64
	}
	if q.control(getState, 0, unsafe.Pointer(&state)) != nil || state.flags&projectsEnforced == 0 {
		q.Close()
		return nil
	}
	return q
}

// Close may be called on nil.
func (q *Quotas) Close() {
	if q != nil {
		_ = q.dir.Close()
	}
}

// Impose puts empty folders into a new project that may hold this many bytes.
func (q *Quotas) Impose(bytes int64, dirs ...string) error {
	project := q.unusedProject()
	for _, dir := range dirs {
		if _, err := projectOf(dir, project); err != nil {
			return fmt.Errorf("put %s in a quota project: %w", dir, err)
		}
	}
	limits := quota{hardKiB: uint64(bytes >> 10), hardInodes: uint64(bytes / leastFileSize), valid: validLimits}
	return os.NewSyscallError("set a project quota", q.control(setQuota, project, unsafe.Pointer(&limits)))
}

// unusedProject stays clear of the low numbers that operators give out.
func (q *Quotas) unusedProject() uint32 {
	for {
		project := 1<<30 + rand.Uint32N(1<<30)
		var now quota
		if q.control(getQuota, project, unsafe.Pointer(&now)) != nil || now.usedInodes == 0 {
			return project
		}
	}
}

// Used returns the bytes that dir's project holds, or 0 if Impose did not make it.
func (q *Quotas) Used(dir string) (int64, error) {
	project, err := projectOf(dir, 0)
	if err != nil || project < 1<<30 {
		return 0, err
	}
	var now quota
	err = q.control(getQuota, project, unsafe.Pointer(&now))
	return int64(max(now.usedBytes, now.usedInodes*leastFileSize)), os.NewSyscallError("read a project quota", err)
}

// Lift removes the limits that Impose set on dir, if any. It may be called on nil.
func (q *Quotas) Lift(dir string) {
	if q == nil {
		return
	}
	if project, err := projectOf(dir, 0); err == nil && project >= 1<<30 {
		_ = q.control(setQuota, project, unsafe.Pointer(&quota{valid: validLimits})) // a leftover limits nothing
	}
}

func (q *Quotas) control(command uintptr, project uint32, data unsafe.Pointer) error {
	_, _, errno := unix.Syscall6(unix.SYS_QUOTACTL_FD, q.dir.Fd(), command<<8|projectQuota, uintptr(project), uintptr(data), 0, 0)
	return asError(errno)
}

// projectOf returns a folder's project, after changing it to set unless that is 0.
func projectOf(dir string, set uint32) (uint32, error) {
	fd, err := openDir(unix.AT_FDCWD, dir)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	var a attributes
	ioctl := func(request uintptr) error {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(&a)))
		return asError(errno)
	}
	if err = ioctl(getAttributes); err == nil && set != 0 {
		a.project, a.flags = set, a.flags|inheritProject
		err = ioctl(setAttributes)
	}
	return a.project, err
}

func asError(errno unix.Errno) error {
	if errors.Is(errno, unix.Errno(0)) {
		return nil
	}
	return errno
}
