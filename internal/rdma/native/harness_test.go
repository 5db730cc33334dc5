package native

import (
	"testing"

	"github.com/verbline/verbline/internal/rdma"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
)

func init() { Protocols = []rdma.Protocol{Protocol{}} }

func (c *conn) self() *conn { return c }

// inner returns the session behind an end.
func inner(e End) *conn { return e.Link.(interface{ self() *conn }).self() }

func windowOf(e End) int {
	inner(e).Lock()
	defer inner(e).Unlock()
	return inner(e).tx.size
}

// grow moves data until from's window has at least size bytes.
func grow(t testing.TB, from, to End, size int) {
	t.Helper()
	for range 100 {
		if windowOf(from) >= size {
			return
		}
		Transfer(t, from, to, size)
	}
	t.Fatalf("the window stays at %d bytes, want %d", windowOf(from), size)
}
