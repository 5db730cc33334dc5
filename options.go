package verbline

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/quota"
)

// A scope is the Node, paths and tenant of one dial or listener.
type scope struct {
	node   *Node
	plain  Path // package net's, on this network
	paths  []Path
	tenant *quota.Group
	served []rdma.Protocol // by a listener
}

func newScope(network string, node *Node, paths []Path, tenant *quota.Group) (s scope, err error) {
	if s.plain, err = plainPath(network); err != nil {
		return s, err
	}
	if s.node = node; node == nil {
		if s.node, err = Default(); err != nil {
			return s, err
		}
	}
	if s.paths = paths; len(paths) == 0 {
		s.paths = s.node.config.Paths
	} else if err := checkPaths(paths); err != nil {
		return s, fmt.Errorf("allowed paths: %w", err)
	}
	if s.tenant = tenant; tenant == nil {
		s.tenant = s.node.Quota()
	} else if tenant.Root() != s.node.Quota().Root() {
		return s, errors.New("the quota group is not in the Node's tree; make it with Node.Quota().NewChild")
	}
	return s, nil
}
