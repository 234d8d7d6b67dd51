// Package agent is the server that runs inside each sandbox.
package agent

import "errors"

// Server runs commands and file operations for a node.
type Server struct{ host Host }

// New returns a server that starts commands through host. Call it once the sandbox's root is in
// place. A process may have only one, because it reaps all of the process's children.
func New(host Host) (*Server, error) { return &Server{host: host}, nil }

// Serve accepts connections on a listening socket, which it takes over, until that fails.
func (s *Server) Serve(listener int) error { return errors.ErrUnsupported }

// ServeStream answers on one byte stream, which it takes over, until that ends.
func (s *Server) ServeStream(fd int) error { return errors.ErrUnsupported }
