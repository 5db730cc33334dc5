//go:build kernel

package launchers

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline/group"
	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// Ranks alternate between the guests, so their numbers say nothing of who
// shares a host.
func TestKernelTwoRanksOnEachGuest(t *testing.T) {
	here := guest.Local(t)
	// As under srun, every rank has the same settings, and the master's address has no RDMA device.
	management := "MASTER_ADDR=" + here.PlainAddr.String()
	for name, settings := range map[string][]string{
		"master on the fabric": {"MASTER_ADDR=" + here.Addr.String(), "VERBLINE_PATHS=shm,rdma"},
		"defaults":             {management, "VERBLINE_IWARP=1"},
		"interface":            {management, "VERBLINE_PATHS=shm,rdma", "VERBLINE_GROUP_ADDR=" + guest.Interface},
	} {
		t.Run(name, func(t *testing.T) { twoRanksOnEachGuest(t, settings) })
	}
}

func twoRanksOnEachGuest(t *testing.T, settings []string) {
	role := guest.Role(t, "rank", func() {
		ctx, cancel := context.WithTimeout(t.Context(), guest.Patience)
		defer cancel()
		if err := beRank(ctx, -1); err != nil {
			t.Error(err)
		}
	})
	hosts := []*guest.Host{guest.Local(t), guest.Peer(t)}
	var ranks []*guest.Process
	for rank := range 4 {
		ranks = append(ranks, hosts[rank%2].Start(t, role.Env(fmt.Sprint("RANK=", rank), "WORLD_SIZE=4", "MASTER_PORT=29500").Env(settings...)))
	}
	plan, err := mesh.NewPlan(2, 4<<10, 64<<10)
	if err != nil {
		t.Fatal(err)
	}
	for rank, process := range ranks {
		paths := []string{"shm rdma shm rdma", "rdma shm rdma shm"}[rank%2]
		want := fmt.Sprintf("segments [%d], paths [%s]", plan.Total(), paths)
		if got := process.Await(t, fmt.Sprintf("rank %d of 4:", rank)); got != want {
			t.Errorf("rank %d has %s, want %s", rank, got, want)
		}
		process.Finish(t)
	}
}

func TestKernelSegmentBeyondTheCgroup(t *testing.T) {
	role := guest.Role(t, "rank", func() {
		if _, err := group.Join(t.Context(), group.Config{}); !errors.Is(err, syscall.ENOMEM) || !strings.Contains(err.Error(), "cgroup") {
			t.Errorf("a segment of 608 MiB in a cgroup of 128 MiB: %v", err)
		}
	})
	guest.Require(t)
	const root, small = "/sys/fs/cgroup/", "/sys/fs/cgroup/small/"
	host := guest.Local(t)
	host.Change(t, "echo +memory >"+root+"cgroup.subtree_control; mkdir "+small+"; echo 128M >"+small+"memory.max",
		"rmdir "+small+"; echo -memory >"+root+"cgroup.subtree_control")
	host.Start(t, role.Env("VERBLINE_EAGER_LIMIT=16M").After("echo $$ >"+small+"cgroup.procs")).Finish(t)
}
