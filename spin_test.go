package verbline_test

import (
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/waittest"
	"github.com/verbline/verbline/internal/wait"
)

func TestSpinOffHoldsWhileTheNodeIsOpen(t *testing.T) {
	spins := func() bool {
		waittest.EndParking()
		return new(wait.Waiter).Spin(func() bool { return true })
	}
	t.Setenv("VERBLINE_SPIN", "off")
	for _, c := range []struct {
		field *bool
		want  bool
	}{{nil, false}, {new(true), true}, {new(false), false}} {
		node, err := verbline.Open(verbline.Config{Spin: c.field})
		if err != nil {
			t.Fatal(err)
		}
		if got := spins(); got != c.want || *node.Config().Spin != c.want {
			t.Errorf("waits poll: %v, want %v", got, c.want)
		}
		if _ = node.Close(); !spins() {
			t.Error("waits do not poll after Close")
		}
	}
}
