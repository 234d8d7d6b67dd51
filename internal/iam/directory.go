package iam

import (
	"context"
	"time"

	"github.com/dsec-sandbox/dsec/internal/cluster"
)

// Directory holds the projects and tokens. It answers from memory, also while etcd is down.
type Directory struct {
	projects *cluster.Table[Project]
	tokens   *cluster.Table[Token]
}

// Open loads the directory, and makes the root project if there is none.
func Open(ctx context.Context, db *cluster.DB) (*Directory, error) {
	projects, err := cluster.OpenTable[Project](ctx, db, "projects")
	if err != nil {
		return nil, err
	}
	tokens, err := cluster.OpenTable[Token](ctx, db, "tokens")
	if err != nil {
		return nil, err
	}
	root := Project{Name: cluster.RootProject, Created: time.Now().UTC()}
	if _, err := projects.Ensure(ctx, root.Name, root); err != nil {
		return nil, err
	}
	return &Directory{projects: projects, tokens: tokens}, nil
}
