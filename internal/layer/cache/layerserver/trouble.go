package layerserver

import (
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"

	"github.com/dsec-sandbox/dsec/internal/layer/cache/disk"
)

// Instant is a time on the host's monotonic clock, which every process shares.
type Instant time.Duration

// Now returns the present Instant.
func Now() Instant {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return Instant(now.Nano())
}

// Trouble is the latest that went wrong with one layer's reads. It is kept in a file, which a
// healthy layer does not have, so that asking never waits for the server.
type Trouble struct {
	FailedAt  Instant `json:"failedAt,omitempty"`
	Reason    string  `json:"reason,omitempty"`
	StalledAt Instant `json:"stalledAt,omitempty"`
}

func troublePath(dir disk.Dir, layer digest.Digest) string {
	return dir.Path(troubleDir, layer.Encoded())
}

func readTrouble(path string) (trouble Trouble, err error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return trouble, nil
	} else if err == nil {
		err = json.Unmarshal(data, &trouble)
	}
	return trouble, err
}

type troubleFile struct {
	path string

	mu     sync.Mutex // guards latest and the file
	latest Trouble
}

// failed must return before the reader is told. If it cannot leave its record, the server exits,
// since its death is the only other way to keep the failure from being scored.
func (t *troubleFile) failed(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if cause.Error() != t.latest.Reason {
		slog.Error("a read failed", "error", cause)
	}
	t.latest.FailedAt, t.latest.Reason = Now(), cause.Error()
	if err := t.write(); err != nil {
		slog.Error("exiting: cannot record a failed read", "error", err)
		os.Exit(1)
	}
}

func (t *troubleFile) stalled() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now := Now(); time.Duration(now-t.latest.StalledAt) > 100*time.Millisecond {
		t.latest.StalledAt = now
		_ = t.write()
	}
}

func (t *troubleFile) write() error {
	data, err := json.Marshal(t.latest)
	if err == nil {
		err = os.WriteFile(t.path+".new", data, 0o600)
	}
	if err == nil {
		err = os.Rename(t.path+".new", t.path)
	}
	return err
}
