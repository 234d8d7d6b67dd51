package wire

import (
	"io/fs"
	"time"
)

// MaxEntries bounds a listing.
const MaxEntries = 250_000

// Path names a file inside the sandbox, and who acts on it.
type Path struct {
	// Name is absolute, or relative to Dir. A leading "~" is the user's home.
	Name string
	// Dir is the base for a relative Name. Empty means the user's home.
	Dir string
	// User is as in Command. Its permissions apply, and it owns what is made.
	User string
}

// Fields implements Message.
func (m *Path) Fields(c *Codec) { c.String(&m.Name); c.String(&m.Dir); c.String(&m.User) }

// Read asks for a regular file's bytes.
type Read struct {
	Path   Path
	Offset int64
	Length int64 // zero means to the end
}

// Fields implements Message.
func (m *Read) Fields(c *Codec) { c.Nested(&m.Path); Int(c, &m.Offset); Int(c, &m.Length) }

// Write says where to put a file, a folder or an archive's contents.
type Write struct {
	Path Path
	// Mode holds Unix permission bits (07777). Zero keeps an existing file's, and gives a new
	// file 0644 and a new folder 0755. An archive's entries have their own.
	Mode uint32
	// Owner, in the form of Path.User, is given all that the call makes. It lets root write
	// anywhere on a user's behalf.
	Owner string
	// Parents makes missing folders above the path.
	Parents bool
	// SetAttributes replaces the file's extended attributes with Attributes.
	SetAttributes bool
	Attributes    []Attribute
}

// Fields implements Message.
func (m *Write) Fields(c *Codec) {
	c.Nested(&m.Path)
	Int(c, &m.Mode)
	c.String(&m.Owner)
	c.Bool(&m.Parents)
	c.Bool(&m.SetAttributes)
	attributes(c, &m.Attributes)
}

// An Attribute is an extended attribute whose name starts with AttributePrefix.
type Attribute struct{ Name, Value string }

// Which extended attributes are read and written, and how many bytes of them for one file.
const (
	AttributePrefix   = "user."
	MaxAttributeBytes = 4096
)

func attributes(c *Codec, list *[]Attribute) {
	List(c, list, func(a *Attribute) { c.String(&a.Name); c.String(&a.Value) })
}

// Tree names a path to list, remove or watch.
type Tree struct {
	Path Path
	// Recursive takes in everything beneath the path. Links are not followed there.
	Recursive bool
	// Depth, if not zero, is how many levels a recursive listing has.
	Depth int
}

// Fields implements Message.
func (m *Tree) Fields(c *Codec) { c.Nested(&m.Path); c.Bool(&m.Recursive); Int(c, &m.Depth) }

// Move renames a file or folder, and makes missing folders above To.
type Move struct {
	Path Path
	To   string // resolved like Path.Name
}

// Fields implements Message.
func (m *Move) Fields(c *Codec) { c.Nested(&m.Path); c.String(&m.To) }

// FileInfo describes a file. A symbolic link is described itself.
type FileInfo struct {
	Path         string // absolute
	Mode         fs.FileMode
	Size         int64
	ModTime      time.Time
	UID, GID     uint32
	Owner, Group string      // names, or numbers where there are none
	Target       string      // of a symbolic link
	Attributes   []Attribute // only from OpStat and OpList
}

// Weight is roughly how many bytes the description takes.
func (m *FileInfo) Weight() int {
	weight := len(m.Path) + len(m.Target) + len(m.Owner) + len(m.Group)
	for _, a := range m.Attributes {
		weight += len(a.Name) + len(a.Value) + 32
	}
	return weight
}

// Fields implements Message.
func (m *FileInfo) Fields(c *Codec) {
	c.String(&m.Path)
	Int(c, &m.Mode)
	Int(c, &m.Size)
	sec, nsec := uint64(m.ModTime.Unix()), uint32(m.ModTime.Nanosecond())
	Int(c, &sec)
	if Int(c, &nsec); c.decoding {
		m.ModTime = time.Unix(int64(sec), int64(nsec%1e9))
	}
	Int(c, &m.UID)
	Int(c, &m.GID)
	c.String(&m.Owner)
	c.String(&m.Group)
	c.String(&m.Target)
	attributes(c, &m.Attributes)
}

// Entries is a part of a listing.
type Entries struct{ Files []FileInfo }

// Fields implements Message.
func (m *Entries) Fields(c *Codec) { List(c, &m.Files, func(f *FileInfo) { c.Nested(f) }) }

// Made answers a request for a folder.
type Made struct {
	Info    FileInfo
	Existed bool
}

// Fields implements Message.
func (m *Made) Fields(c *Codec) { c.Nested(&m.Info); c.Bool(&m.Existed) }

// Change is what happened to a watched file.
type Change uint8

// The changes. A move is Renamed for the old name and Created for the new.
const (
	Created Change = iota + 1
	Written
	Removed
	Renamed
	Chmodded
)

// Event is a change in a watched folder.
type Event struct {
	Name   string // relative to the folder
	Change Change
}

// Fields implements Message.
func (m *Event) Fields(c *Codec) { c.String(&m.Name); Int(c, &m.Change) }
