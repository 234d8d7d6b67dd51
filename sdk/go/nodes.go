package dsec

import (
	"context"

	dsecv1 "github.com/dsec-sandbox/dsec/api/dsec/v1"
)

// Node describes a node of the cluster. Only admins of the root project see and manage nodes.
type Node = dsecv1.Node

// Nodes lists the cluster's nodes, with the lost ones last.
func (c *Client) Nodes(ctx context.Context) ([]*Node, error) {
	res, err := call(ctx, c, api.ListNodes, &dsecv1.ListNodesRequest{})
	return res.GetNodes(), err
}

// CordonNode stops or resumes placing new sandboxes on a node.
func (c *Client) CordonNode(ctx context.Context, id string, cordoned bool) (*Node, error) {
	res, err := call(ctx, c, api.CordonNode, &dsecv1.CordonNodeRequest{Id: id, Undo: !cordoned})
	return res.GetNode(), err
}

// RemoveNode takes a node out of the cluster for good. It must be lost, or cordoned and empty,
// unless force is set: then its sandboxes are lost.
func (c *Client) RemoveNode(ctx context.Context, id string, force bool) error {
	_, err := call(ctx, c, api.RemoveNode, &dsecv1.RemoveNodeRequest{Id: id, Force: force})
	return err
}
