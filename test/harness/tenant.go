package harness

import (
	"crypto/rand"
	"strings"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
)

// Tenant is a project, with an admin's token and a client that holds it.
type Tenant struct {
	*dsec.Client
	Project, Token string
}

// NewTenant makes a project beneath the root, and shares "base" with it.
func (s *Server) NewTenant(t testing.TB, quota dsec.Quota) Tenant {
	t.Helper()
	project, err := s.Client.CreateProject(t.Context(), "p-"+strings.ToLower(rand.Text()[:10]), quota)
	if err != nil {
		t.Fatal(err)
	}
	if err := s.Client.Share(t.Context(), "base", true); err != nil {
		t.Fatal(err)
	}
	token, _, err := s.Client.CreateToken(t.Context(), dsec.TokenOptions{Project: project.GetName()})
	if err != nil {
		t.Fatal(err)
	}
	return Tenant{Client: Connect(t, dsec.Config{URL: s.URL, Token: token}), Project: project.GetName(), Token: token}
}

// Connect returns a client that is closed when the test ends.
func Connect(t testing.TB, config dsec.Config) *dsec.Client {
	t.Helper()
	client, err := dsec.New(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}
