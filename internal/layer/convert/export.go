package convert

import (
	"io"

	"github.com/dsec-sandbox/dsec/internal/layer/erofs"
)

// WriteTar writes a layer as an OCI layer tar, in the order of its data.
func WriteTar(w io.Writer, r *erofs.Reader) error {
	root, err := r.Inode(r.Root())
	if err != nil {
		return err
	}
	x := exporter{r: r, out: NewTarWriter(w), links: map[erofs.ID]string{}}
	if err := x.writeEntries("", root); err != nil {
		return err
	}
	return x.out.Close()
}

type exporter struct {
	r     *erofs.Reader
	out   *TarWriter
	links map[erofs.ID]string // the first path of each inode that has several
}

func (x *exporter) writeEntries(path string, dir *erofs.Inode) error {
	entries, err := x.r.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, folders := range []bool{false, true} {
		for _, d := range entries {
			if (&erofs.Entry{Mode: d.Type}).IsDir() != folders {
				continue
			}
			if err := x.write(path+"/"+d.Name, d.ID); err != nil {
				return err
			}
		}
	}
	return nil
}

func (x *exporter) write(path string, id erofs.ID) error {
	inode, err := x.r.Inode(id)
	switch {
	case err != nil:
		return err
	case inode.IsWhiteout():
		return x.out.Whiteout(path)
	case inode.IsDir():
		if err := x.out.Add(path, inode.Entry, nil); err != nil {
			return err
		}
		return x.writeEntries(path, inode)
	case x.links[id] != "":
		return x.out.Link(path, x.links[id], inode.Entry)
	case inode.Links > 1:
		x.links[id] = path
	}
	return x.out.Add(path, inode.Entry, x.r.Data(inode))
}
