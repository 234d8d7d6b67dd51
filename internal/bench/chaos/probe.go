package chaos

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/dsec-sandbox/dsec/internal/bench"
	"github.com/dsec-sandbox/dsec/internal/bench/corpus"
	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

const (
	probeLayer    = "probe"
	probePatience = time.Minute
)

var probeFiles = corpus.Files{Seed: 2, Count: 128, Size: 256 << 10}

// readWhileDown kills the server under a command that reads one new file after another, and keeps
// it down until the cache shows that more were fetched. It returns how many files were read right
// while it was down.
func readWhileDown(ctx context.Context, server *bench.Server) (int, error) {
	box, err := server.Client.Create(ctx, dsec.Spec{Layers: []string{probeLayer}, Job: job})
	if err != nil {
		return 0, err
	}
	// All that the loop needs from base is fetched first, so that only its files grow the cache.
	if err := bench.Succeeded(box.Exec(ctx, dsec.Script("sha256sum </dev/null; sleep 0"))); err != nil {
		return 0, err
	}
	reader, err := box.Start(ctx, dsec.Script(`for file in /data/*; do
		[ ! -e /stop ] || break
		echo "${EPOCHREALTIME/./} $(sha256sum <$file) ${EPOCHREALTIME/./}"; sleep 0.2
	done`))
	if err != nil {
		return 0, err
	}
	server.Kill()
	from, enough := time.Now(), server.CachedBytes()+int64(4*probeFiles.Size)
	for ctx.Err() == nil && server.CachedBytes() < enough && time.Since(from) < probePatience {
		time.Sleep(20 * time.Millisecond)
	}
	until := time.Now()
	if err := errors.Join(server.Restart(ctx), box.Write(ctx, "/stop", nil)); err != nil {
		return 0, err
	}
	result, err := reader.Wait(ctx)
	if err := bench.Succeeded(result, err); err != nil {
		return 0, err
	}
	read := 0
	for i, line := range strings.Split(strings.TrimSpace(string(result.Stdout)), "\n") {
		var began, ended int64
		if _, err := fmt.Sscanf(line, fmt.Sprintf("%%d %x - %%d", sha256.Sum256(probeFiles.Content(i))), &began, &ended); err != nil {
			return 0, fmt.Errorf("file %d was read wrongly: %q", i, line)
		}
		if began > from.UnixMicro() && ended < until.UnixMicro() {
			read++
		}
	}
	return read, box.Destroy(ctx)
}
