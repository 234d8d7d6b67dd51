package layers

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"

	"github.com/klauspost/compress/gzip"

	"github.com/dsec-sandbox/dsec/internal/bench"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

const workspaceFileBytes = 40_000

func workspacePath(i int) string { return fmt.Sprintf("workspace/%d/%d.txt", i/100, i) }

// stacking compares a workspace as a layer with the same as a tar.gz. The archive is itself in a
// cached layer, so that its side pays for nothing but unpacking.
func (r *run) stacking(ctx context.Context) error {
	r.env.Sayf("making a workspace of %d MB", r.WorkspaceMB)
	count, dir := r.WorkspaceMB*1e6/workspaceFileBytes, filepath.Join(r.env.Dir, "archive")
	archive := filepath.Join(dir, "workspace.tar.gz")
	if err := errors.Join(os.Mkdir(dir, 0o755), writeWorkspace(archive, count)); err != nil {
		return err
	}
	for name, path := range map[string]string{"workspace": archive, "archive": dir} {
		if _, err := r.server.Client.CreateLayer(ctx, name, path, dsec.ImportOptions{}); err != nil {
			return err
		}
	}
	look := "test -s /" + workspacePath(count-1)
	sides := []struct {
		layer, script string
		samples       bench.Samples
	}{{layer: "workspace", script: look}, {layer: "archive", script: "tar -C / -xzf /workspace.tar.gz && " + look}}
	for range 1 + r.Rounds {
		for i, side := range sides {
			err := r.timeStart(ctx, &sides[i].samples, side.layer, func(box *dsec.Sandbox) error {
				return bench.Succeeded(box.Exec(ctx, dsec.Script(side.script)))
			})
			if err != nil {
				return err
			}
		}
	}
	stacked, unpacked := sides[0].samples[1:].Median(), sides[1].samples[1:].Median()
	r.report.Add("start with the workspace stacked, the first time", sides[0].samples[:1].Median(), "ms")
	r.report.Add("start with the workspace stacked", stacked, "ms")
	r.report.Add("start and unpack the workspace's tar.gz", unpacked, "ms")
	r.report.AtLeast("stacking is faster by", unpacked/stacked, "x", 20)
	r.report.Notef("A start is a create and one command. Figures are medians of %d, by turns. The workspace is %d MB of text in %d files.", r.Rounds, r.WorkspaceMB, count)
	return nil
}

// writeWorkspace writes files of made-up words, which compress about as well as source code.
func writeWorkspace(path string, count int) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer file.Close()
	compressed := gzip.NewWriter(file)
	archive := tar.NewWriter(compressed)
	random := rand.New(rand.NewPCG(1, 1))
	words := make([]string, 400)
	for i := range words {
		words[i] = strconv.FormatUint(random.Uint64()>>random.IntN(48), 36) + " "
	}
	var text []byte
	for i := range count {
		for text = text[:0]; len(text) < workspaceFileBytes; {
			text = append(text, words[random.IntN(len(words))]...)
		}
		if err := archive.WriteHeader(&tar.Header{Name: workspacePath(i), Mode: 0o644, Size: workspaceFileBytes}); err != nil {
			return err
		}
		if _, err := archive.Write(text[:workspaceFileBytes]); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), compressed.Close())
}
