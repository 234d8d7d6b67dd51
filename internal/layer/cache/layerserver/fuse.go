package layerserver

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// Layer number n has two files: "n", with node id 2n, and "n.map", with node id 2n+1.
const mappableSuffix = ".map"

func fileName(number uint64) string { return strconv.FormatUint(number, 10) }

// mountDetached mounts the layers nowhere, and returns a descriptor for the mount.
func mountDetached(layers *table) (server *fuse.Server, mount int, err error) {
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, 0, fmt.Errorf("open /dev/fuse: %w", err)
	}
	config, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, 0, fmt.Errorf("mount FUSE: %w", err)
	}
	defer unix.Close(config)
	options := map[string]string{"source": "dsec-layers", "fd": strconv.Itoa(device), "rootmode": "40000", "user_id": "0", "group_id": "0"}
	for key, value := range options {
		if err := unix.FsconfigSetString(config, key, value); err != nil {
			return nil, 0, fmt.Errorf("mount FUSE: %s: %w", key, err)
		}
	}
	// A VMM is not root. Only those who are handed a descriptor can reach the mount.
	if err = unix.FsconfigSetFlag(config, "allow_other"); err == nil {
		err = unix.FsconfigCreate(config)
	}
	if err == nil {
		mount, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
	}
	if err != nil {
		return nil, 0, fmt.Errorf("mount FUSE: %w", err)
	}
	server, err = fuse.NewServer(&filesystem{fuse.NewDefaultRawFileSystem(), layers}, fmt.Sprintf("/dev/fd/%d", device), &fuse.MountOptions{
		MaxWrite:                 1 << 20, // bounds reads too
		MaxBackground:            256,
		DisableXAttrs:            true,
		DisableSplice:            true,
		ExplicitDataCacheControl: true,
		// With passthrough the mount counts as stacked, and EROFS refuses files in it.
		DisabledCapabilities: fuse.CAP_PASSTHROUGH,
		// The default answers EIO, which nothing would record.
		PanicHandler: func(cause any) fuse.Status { panic(cause) },
	})
	return server, mount, err
}

type filesystem struct {
	fuse.RawFileSystem
	layers *table
}

const attrTimeout = math.MaxInt32 * time.Second

func (f *filesystem) attributes(node uint64, attr *fuse.Attr) fuse.Status {
	if node == fuse.FUSE_ROOT_ID {
		*attr = fuse.Attr{Ino: node, Mode: unix.S_IFDIR | 0o500, Nlink: 2}
		return fuse.OK
	}
	s := f.layers.find(node/2, false)
	if s == nil {
		return fuse.ENOENT
	}
	size := uint64(s.file.Size())
	*attr = fuse.Attr{Ino: node, Mode: unix.S_IFREG | 0o444, Nlink: 1, Size: size, Blocks: (size + 511) / 512, Blksize: 4096}
	return fuse.OK
}

func (f *filesystem) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	name, mappable := strings.CutSuffix(name, mappableSuffix)
	number, err := strconv.ParseUint(name, 10, 63)
	if err != nil || number == 0 {
		return fuse.ENOENT
	}
	if out.NodeId = 2 * number; mappable {
		out.NodeId++
	}
	out.SetAttrTimeout(attrTimeout)
	return f.attributes(out.NodeId, &out.Attr)
}

func (f *filesystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.SetTimeout(attrTimeout)
	return f.attributes(in.NodeId, &out.Attr)
}

func (f *filesystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if f.layers.find(in.NodeId/2, true) == nil {
		return fuse.ENOENT
	}
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
	if in.NodeId%2 == 0 {
		// Besides a second copy, the page cache would read ahead with no idea where files end.
		out.OpenFlags |= fuse.FOPEN_DIRECT_IO
	}
	return fuse.OK
}

func (f *filesystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	if s := f.layers.find(in.NodeId/2, false); s != nil {
		f.layers.release(s)
	}
}

// Read ignores interrupts: its pages are shared, and a signal to one reader must not fail them.
func (f *filesystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	s := f.layers.find(in.NodeId/2, true)
	if s == nil {
		return nil, fuse.EBADF
	}
	defer f.layers.release(s)
	offset := int64(in.Offset)
	if offset >= s.file.Size() {
		return fuse.ReadResultData(nil), fuse.OK
	}
	buf = buf[:min(int64(in.Size), s.file.Size()-offset)]
	if err := s.file.Fill(buf, offset); err != nil {
		s.trouble.failed(err)
		return nil, fuse.EIO
	}
	return fuse.ReadResultData(buf), fuse.OK
}

func (f *filesystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: 4096, Frsize: 4096, NameLen: 255}
	return fuse.OK
}
