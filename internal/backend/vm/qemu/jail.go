package qemu

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/dsec-sandbox/dsec/internal/backend/vm/vmm"
)

// enterJail leaves the calling thread with a read-only root that has the host's programs and
// libraries, a few devices, and the folder seed, if any, at /seed.
func (d *Driver) enterJail(root string, user int, seed string) error {
	if err := unix.Mount("jail", root, "tmpfs", unix.MS_NOSUID, "mode=755,size=64k"); err != nil {
		return fmt.Errorf("mount a jail at %s: %w", root, err)
	}
	unix.Umask(0o022) // this thread's own, since it left the mount namespace
	// QEMU takes open files only as paths in /proc/self/fd.
	if err := vmm.MountProc(root); err != nil {
		return err
	}
	binds := map[string]string{}
	for _, dir := range []string{"/usr", "/lib", "/lib64", filepath.Dir(filepath.Dir(d.program))} {
		if dir != "/" {
			binds[dir] = dir
		}
	}
	if seed != "" {
		binds["/seed"] = seed
	}
	for target, source := range binds {
		if err := bindReadOnly(source, root+target); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("bind %s into the jail: %w", source, err)
		}
	}
	devices := []string{"/dev/null", "/dev/urandom"}
	if d.accel == "kvm" {
		devices = append(devices, "/dev/kvm")
	}
	for _, device := range devices {
		var st unix.Stat_t
		err := errors.Join(os.MkdirAll(root+"/dev", 0o755), unix.Stat(device, &st),
			unix.Mknod(root+device, unix.S_IFCHR|0o600, int(st.Rdev)), os.Chown(root+device, user, user))
		if err != nil {
			return fmt.Errorf("make %s in the jail: %w", device, err)
		}
	}
	if err := unix.Chdir(root); err != nil {
		return os.NewSyscallError("chdir", err)
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	return errors.Join(unix.Unmount(".", unix.MNT_DETACH),
		unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID, ""))
}

func bindReadOnly(source, target string) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, attr); err != nil {
		return err
	}
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	return unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// protectMemory keeps a QEMU that the calling thread starts from writing the snapshot that it maps.
//
// QEMU opens a memory file for writing even to map it privately, and punches holes in it when the
// guest reports free pages, which would corrupt every other clone. So it gets the file read-only, as
// its standard input, and a filter makes two calls return 0 without running. One is that open,
// known as the only one without O_CLOEXEC, which so yields descriptor 0. The other is the punch,
// after which QEMU goes on to drop its private pages. A QEMU that did otherwise would be refused by
// the file's mode.
func protectMemory() error {
	const number, firstArgument, thirdArgument = 0, 16, 32 // in struct seccomp_data
	program, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: number, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.SYS_OPENAT, SkipFalse: 2},
		bpf.LoadAbsolute{Off: thirdArgument, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.O_RDWR, SkipTrue: 3, SkipFalse: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.SYS_FALLOCATE, SkipFalse: 3},
		bpf.LoadAbsolute{Off: firstArgument, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0, SkipFalse: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW},
	})
	if err != nil {
		return err
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&filter))); errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}
