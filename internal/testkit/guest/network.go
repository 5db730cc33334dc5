//go:build linux

package guest

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// PullCable unplugs the calling guest's cable and waits until its RDMA port is
// down. The other guest's port stays up, as behind a switch. The cable goes
// back when the test calls plug, or ends.
func PullCable(t testing.TB) (plug func()) {
	t.Helper()
	Require(t)
	plug = func() { setCable(t, "on", "ACTIVE") }
	t.Cleanup(plug)
	setCable(t, "off", "DOWN")
	return plug
}

func setCable(t testing.TB, cable, port string) {
	t.Helper()
	request := filepath.Join(os.Getenv("XCHG"), fmt.Sprintf("%d.cable-%s", Local(t).number, cable))
	// The host removes a request as soon as it sees it, which would fail a create that is under way.
	if err := errors.Join(os.WriteFile(request+".new", nil, 0o644), os.Rename(request+".new", request)); err != nil {
		t.Fatal(err)
	}
	Eventually(t, "the port to be "+port, func() bool {
		if _, err := os.Stat(request); err == nil {
			return false
		}
		state, err := os.ReadFile("/sys/class/infiniband/" + Device + "/ports/1/state")
		return os.IsNotExist(err) || strings.Contains(string(state), port)
	})
}

// SetDefaultClass sets the traffic class of the host's RoCE port, as an
// administrator does with cma_roce_tos, until the test ends.
func (h *Host) SetDefaultClass(t testing.TB, tos int) {
	t.Helper()
	RequireRoCE(t, "only RoCE ports have a default traffic class")
	dir := "/sys/kernel/config/rdma_cm/" + Device
	set := func(tos int) string {
		return fmt.Sprintf("mkdir %s; echo %d >%[1]s/ports/1/default_roce_tos; rmdir %[1]s", dir, tos)
	}
	h.Change(t, set(tos), set(0))
}

// A Netem is a fault on the packets that one guest sends over the cable.
type Netem struct {
	host    *Host
	removed bool
}

// Netem applies the options of tc-netem(8), such as "loss 3%" or "delay 50ms",
// until Remove or the end of the test. Traffic within a guest bypasses it.
func (h *Host) Netem(t testing.TB, options string) *Netem {
	t.Helper()
	h.Shell(t, "tc qdisc replace dev "+Interface+" root netem "+options)
	n := &Netem{host: h}
	t.Cleanup(func() { n.Remove(t) })
	return n
}

// Dropped returns the number of packets dropped so far. Call it before Remove.
func (n *Netem) Dropped(t testing.TB) int {
	t.Helper()
	var qdiscs []struct {
		Kind  string
		Drops int
	}
	text := n.host.Shell(t, "tc -s -j qdisc show dev "+Interface)
	if err := json.Unmarshal([]byte(text), &qdiscs); err != nil || len(qdiscs) == 0 || qdiscs[0].Kind != "netem" {
		t.Fatalf("no netem statistics in %q: %v", text, err)
	}
	return qdiscs[0].Drops
}

// Remove ends the fault.
func (n *Netem) Remove(t testing.TB) {
	t.Helper()
	if !n.removed {
		n.removed = true
		// A later Netem may have replaced this one, and been removed already.
		n.host.Shell(t, "tc qdisc del dev "+Interface+" root || ! tc qdisc show dev "+Interface+" | grep netem")
	}
}
