package rdma_test

import (
	"testing"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
)

func init() { Protocols = []rdma.Protocol{native.Protocol{}} }

// grow moves data until both ends have pinned a window.
func grow(t *testing.T, from, to End) {
	t.Helper()
	for i := 0; rdma.EndpointOf(from.Link).Mappings() < 2 || rdma.EndpointOf(to.Link).Mappings() < 2; i++ {
		if i == 100 {
			t.Fatal("no window is pinned")
		}
		Transfer(t, from, to, 256<<10)
	}
	Transfer(t, from, to, 64<<10) // by now the sender has switched to it
}
