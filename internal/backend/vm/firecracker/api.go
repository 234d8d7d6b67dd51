package firecracker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"

	"github.com/dsec-sandbox/dsec/internal/backend/vm/vmm"
)

type object = map[string]any

// request is one call of Firecracker's API. None that we make has a reply.
type request struct {
	method, path string
	body         object
}

func put(path string, body object) request { return request{http.MethodPut, path, body} }

func setState(state string) request { return request{http.MethodPatch, "/vm", object{"state": state}} }

// call makes requests in order, and stops at the first that fails.
func call(ctx context.Context, dir string, requests ...request) error {
	transport := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return vmm.Dial(ctx, filepath.Join(jailRoot(dir), apiSocket))
	}}
	defer transport.CloseIdleConnections()
	for _, r := range requests {
		if err := r.send(ctx, transport); err != nil {
			return fmt.Errorf("Firecracker's %s %s: %w", r.method, r.path, err) //nolint:staticcheck // a name
		}
	}
	return nil
}

func (r request) send(ctx context.Context, transport *http.Transport) error {
	body, encodeErr := json.Marshal(r.body)
	req, err := http.NewRequestWithContext(ctx, r.method, "http://localhost"+r.path, bytes.NewReader(body))
	if err := errors.Join(encodeErr, err); err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	res, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if res.StatusCode == http.StatusNoContent {
		return nil
	}
	said, _ := io.ReadAll(io.LimitReader(res.Body, 500))
	return fmt.Errorf("status %d: %s", res.StatusCode, said)
}
