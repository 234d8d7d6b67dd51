package archive_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dsec-sandbox/dsec/sdk/go/internal/archive"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// unpack unpacks headers into a folder beside a secret, and checks that nothing leads out of it.
func unpack(t *testing.T, headers ...tar.Header) error {
	t.Helper()
	parent := t.TempDir()
	target := filepath.Join(parent, "target")
	must(t, os.WriteFile(filepath.Join(parent, "secret"), []byte("secret"), 0o600))
	var data bytes.Buffer
	w := tar.NewWriter(&data)
	for _, header := range headers {
		header.Mode = 0o6777
		must(t, w.WriteHeader(&header))
	}
	must(t, w.Close())
	result := archive.Unpack(&data, target)

	beside, _ := os.ReadDir(parent)
	if secret, _ := os.ReadFile(filepath.Join(parent, "secret")); len(beside) != 2 || string(secret) != "secret" {
		t.Fatalf("%v wrote outside its folder", headers)
	}
	must(t, filepath.WalkDir(target, func(path string, _ fs.DirEntry, err error) error {
		if real, err := filepath.EvalSymlinks(path); err == nil && !strings.HasPrefix(real, target) {
			t.Fatalf("%v left %s, which leads to %s", headers, path, real)
		}
		if info, err := os.Lstat(path); err == nil && info.Mode()&(fs.ModeSetuid|fs.ModeSetgid) != 0 {
			t.Fatalf("%s has the mode %s", path, info.Mode())
		}
		return err
	}))
	return result
}

func TestHostileArchiveIsRefused(t *testing.T) {
	for _, headers := range [][]tar.Header{
		{{Name: "../secret"}},
		{{Name: "a/../../secret"}},
		{{Name: "/secret"}},
		{{Typeflag: tar.TypeSymlink, Name: "here", Linkname: "."}, {Typeflag: tar.TypeSymlink, Name: "here/up", Linkname: ".."}},
		{{Name: "d/f"}, {Typeflag: tar.TypeSymlink, Name: "d", Linkname: "."}},
	} {
		if err := unpack(t, headers...); !errors.Is(err, archive.ErrUnsafe) {
			t.Errorf("%v gave %v", headers, err)
		}
	}
}

func TestRandomArchivesStayInside(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	path := func(parts ...string) string {
		chosen := make([]string, 1+random.IntN(3))
		for i := range chosen {
			chosen[i] = parts[random.IntN(len(parts))]
		}
		return strings.Join(chosen, "/")
	}
	kinds := []byte{tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeSymlink, tar.TypeLink}
	unpacked := 0
	for range 500 {
		headers := make([]tar.Header, 1+random.IntN(6))
		for i := range headers {
			headers[i] = tar.Header{Typeflag: kinds[random.IntN(len(kinds))], Name: path("a", "b", "c", "secret"), Linkname: path("a", "b", ".", "..", "..", "secret")}
		}
		if unpack(t, headers...) == nil {
			unpacked++
		}
	}
	if unpacked < 100 {
		t.Errorf("only %d archives were accepted", unpacked)
	}
}

func TestFolderComesBack(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	must(t, os.MkdirAll(filepath.Join(from, "d/empty"), 0o755))
	must(t, os.WriteFile(filepath.Join(from, "d/run"), []byte("text"), 0o700))
	must(t, os.Link(filepath.Join(from, "d/run"), filepath.Join(from, "hard")))
	must(t, os.Symlink("../hard", filepath.Join(from, "d/soft")))
	var data bytes.Buffer
	must(t, archive.Pack(&data, from, archive.NoOwners))
	must(t, archive.Unpack(&data, to))

	file, err := os.Stat(filepath.Join(to, "d/run"))
	must(t, err)
	linked, err := os.Stat(filepath.Join(to, "d/soft"))
	must(t, err)
	if _, err := os.Stat(filepath.Join(to, "d/empty")); err != nil || !os.SameFile(file, linked) || file.Mode() != 0o700 || file.Size() != 4 {
		t.Errorf("came back as %+v and %+v, %v", file, linked, err)
	}
}
