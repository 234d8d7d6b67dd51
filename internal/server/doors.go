package server

import (
	"net/http"

	"github.com/dsec-sandbox/dsec/internal/gateway"
)

// doors puts the API and the other front doors on one port. Each checks its callers' tokens itself.
func (p *process) doors(_ GatewayOptions, g *gateway.Gateway) (http.Handler, error) {
	mux := http.NewServeMux()
	g.Mount(mux) // last, once g.Server has all its services
	return mux, nil
}
