package qemu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/dsec-sandbox/dsec/internal/backend/vm/control"
	"github.com/dsec-sandbox/dsec/internal/backend/vm/vmm"
)

// The screen file is the first that QEMU inherits, so that a later node process knows its number.
const screenFile, screenPath = "screen", "/proc/self/fd/3"

// command collects QEMU's arguments, the files that they name, and errors.
type command struct {
	args  []string
	files []*os.File // inherited from descriptor 3 on
	owned []*os.File
	err   error
}

func (c *command) add(flag, format string, args ...any) {
	c.args = append(c.args, flag, fmt.Sprintf(format, args...))
}

// pass returns the descriptor under which QEMU will have a file.
func (c *command) pass(file *os.File) int {
	c.files = append(c.files, file)
	return 2 + len(c.files)
}

func (c *command) path(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(c.pass(file)) }

func (c *command) own(file *os.File, err error) *os.File {
	c.owned, c.err = append(c.owned, file), errors.Join(c.err, err)
	return file
}

// writable gives one of the machine's files to its user, who cannot reach it by any other path.
func (c *command) writable(m vmm.Machine, name string) string {
	file := c.own(os.OpenFile(filepath.Join(m.Dir, name), os.O_RDONLY|os.O_CREATE, 0o600))
	c.err = errors.Join(c.err, file.Chown(m.User, m.User))
	return c.path(file)
}

func (c *command) close() {
	for _, file := range c.owned {
		_ = file.Close()
	}
}

func (d *Driver) command(m vmm.Machine, restore bool) *command {
	c := &command{args: []string{"-nodefaults", "-no-user-config", "-S", "-display", "none"}}
	c.writable(m, screenFile)
	c.add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny")
	c.add("-machine", "q35,memory-backend=%s,sata=off,smbus=off,vmport=off,dump-guest-core=off,mem-merge=off", mainBlock)
	c.add("-smp", "%d", m.CPUs)
	if d.accel == "kvm" {
		c.args = append(c.args, "-accel", "kvm", "-cpu", "host")
	} else {
		// This is x86-64-v2. Wider vectors are slower to emulate than the code that they replace.
		c.args = append(c.args, "-accel", "tcg,tb-size=128", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+rdrand,-svm")
	}
	if restore {
		c.add("-object", "memory-backend-file,id=%s,size=%dM,share=off,mem-path=/proc/self/fd/0", mainBlock, m.MemoryMB)
		c.add("-incoming", "defer")
	} else {
		c.add("-object", "memory-backend-ram,id=%s,size=%dM", mainBlock, m.MemoryMB)
	}
	for _, name := range []string{monitorSocket, channelSocket} {
		c.add("-chardev", "socket,id=%s,server=on,wait=off,fd=%d", name, c.pass(c.own(vmm.Listen(filepath.Join(m.Dir, name)))))
	}
	c.add("-mon", "chardev=%s,mode=control", monitorSocket)
	c.add("-chardev", "file,id=console,append=on,path=%s", c.writable(m, vmm.ConsoleFile))
	c.add("-serial", "chardev:console")
	c.add("-device", "virtio-serial-pci,max_ports=2")
	c.add("-device", "virtserialport,chardev=%s,name=%s", channelSocket, control.PortName)
	c.add("-device", "virtio-balloon-pci,free-page-reporting=on")
	if m.Image == nil || !m.Image.Reboots {
		c.args = append(c.args, "-no-reboot")
	}
	if m.Image != nil {
		c.fullVM(m)
	} else {
		c.microVM(m)
	}
	return c
}

func (c *command) microVM(m vmm.Machine) {
	c.args = append(c.args, "-append", m.Arguments,
		"-kernel", c.path(c.own(os.Open(m.Kernel))), "-initrd", c.path(c.own(os.Open(m.Initramfs))))
	// The disk ends with the host, as the guest's memory does, so syncing it would gain nothing.
	c.add("-drive", "if=none,id=disk,format=raw,cache=unsafe,discard=unmap,werror=report,file.locking=off,file=%s",
		c.writable(m, vmm.DiskFile))
	c.add("-device", "virtio-blk-pci,drive=disk,num-queues=1")

	addresses := int64(m.MemoryMB+1024) << 20
	for i, layer := range m.Layers {
		info, err := layer.Stat()
		if err != nil {
			c.err = errors.Join(c.err, err)
			return
		}
		if m.DAX {
			addresses += info.Size()
			c.add("-object", "memory-backend-file,id=layer%d,size=%d,share=on,readonly=on,mem-path=%s", i, info.Size(), c.path(layer))
			c.add("-device", "virtio-pmem-pci,memdev=layer%d", i)
		} else {
			c.add("-drive", "if=none,id=layer%d,format=raw,readonly=on,file.locking=off,file=%s", i, c.path(layer))
			c.add("-device", "virtio-blk-pci,drive=layer%d,num-queues=1", i)
		}
	}
	c.add("-m", "%dM,maxmem=%dM", m.MemoryMB, addresses>>20)
}

func (c *command) fullVM(m vmm.Machine) {
	c.add("-m", "%dM", m.MemoryMB)
	// Every node of the chain is spelled out, so that QEMU probes no format and follows no name.
	c.add("-blockdev", "driver=raw,node-name=window,read-only=on,offset=%d,size=%d,file.driver=file,file.locking=off,file.filename=%s",
		m.Image.Offset, m.Image.Length, c.path(m.Image.File))
	c.add("-blockdev", `{"driver":%q,"node-name":"image","read-only":true,"file":"window"%s}`,
		m.Image.Format, map[string]string{"qcow2": `,"backing":null`}[m.Image.Format])
	c.add("-blockdev", "driver=qcow2,node-name=disk,backing=image,cache.no-flush=on,file.driver=file,file.locking=off,file.filename=%s",
		c.writable(m, vmm.DiskFile))
	c.add("-device", "virtio-blk-pci,drive=disk,bootindex=0,werror=report")
	c.add("-blockdev", "driver=vvfat,node-name=seed,read-only=on,dir=/seed,label=CIDATA")
	for _, device := range []string{"virtio-blk-pci,drive=seed", "VGA", "qemu-xhci", "usb-tablet", "vmgenid,guid=auto"} {
		c.add("-device", "%s", device)
	}
}
