package vm

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/dsec-sandbox/dsec/internal/backend/vm/assets"
	"github.com/dsec-sandbox/dsec/internal/backend/vm/control"
)

// seed is what makes cloud-init, or a unit in the image, start the agent of a full VM.
//
//go:embed seed
var seed embed.FS

// programs are the files through which guests get this dsec's own code.
type programs struct{ digest, initramfs, seed string }

func (h *host) guestProgram() string { return filepath.Join(filepath.Dir(h.Agent), "dsec-guest") }

// installPrograms leaves those of other versions in place, since a guest may still be reading its seed.
func (h *host) installPrograms() (p programs, err error) {
	guest, guestErr := os.ReadFile(h.guestProgram())
	agent, agentErr := os.ReadFile(h.Agent)
	var modules []byte
	if h.kernel != nil {
		modules, err = os.ReadFile(h.kernel.Initramfs)
	}
	if err := errors.Join(err, guestErr, agentErr); err != nil {
		return p, err
	}
	var archive assets.Archive
	archive.Add(control.InitPath, 0o755, guest)
	archive.Add(control.AgentPath, 0o755, agent)
	initramfs := append(modules, archive.Bytes()...)

	p.digest = fmt.Sprintf("%x", sha256.Sum256(initramfs))
	dir := filepath.Join(h.dir, "programs", p.digest)
	p.initramfs, p.seed = dir+"/initramfs", dir+"/seed"
	if exists(dir) {
		return p, nil
	}
	temp := dir + unfinished
	err = errors.Join(os.RemoveAll(temp), os.MkdirAll(temp, 0o700), os.CopyFS(temp, seed),
		os.WriteFile(temp+"/initramfs", initramfs, 0o600), os.WriteFile(temp+"/seed/guest", guest, 0o600), os.Chmod(temp+"/seed", 0o755))
	files, _ := filepath.Glob(temp + "/seed/*")
	for _, file := range append(files, temp+"/initramfs") {
		err = errors.Join(err, os.Chmod(file, 0o444)) // for monitors, whatever the umask
	}
	if err != nil {
		return p, err
	}
	return p, os.Rename(temp, dir)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
