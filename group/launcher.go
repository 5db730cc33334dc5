package group

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/pmi"
)

// masterKey holds rank 0's address and the job's token, joined by a comma.
const masterKey = "verbline-master-1"

// session is this process's one session with its launcher. It stays reachable
// after a failed Join: if the collector closed it, the launcher would kill the
// job before the error is printed.
var session struct {
	taken   atomic.Bool
	client  *pmi.Client
	present net.Listener
}

// askLauncher completes the configuration through PMI. Rank 0 starts listening.
func (j *joining) askLauncher(ctx context.Context, getenv func(string) string) error {
	if session.taken.Swap(true) {
		return errors.New("under mpiexec or srun a process joins once; for a second group, set Config.Rank, Size and Master")
	}
	client, err := pmi.Connect(ctx, getenv)
	if err != nil {
		return err
	}
	session.client, j.launcher = client, client
	j.Rank, j.Size = client.Rank(), client.Size()
	if err := checkPlace(j.Rank, j.Size); err != nil || j.Size == 1 {
		return err
	}
	nodes, err := client.Nodes(ctx)
	if err != nil {
		return err
	}
	if j.Rank == 0 {
		if err := j.announce(ctx, nodes); err != nil {
			return err
		}
	}
	if err := rollCall(ctx, client, nodes); err != nil {
		return err
	}
	value, err := client.Get(ctx, masterKey)
	if err != nil {
		return fmt.Errorf("rank 0 left no address, so it may be another program: %w", err)
	}
	master, token, _ := strings.Cut(value, ",")
	if _, err := netip.ParseAddrPort(master); err != nil || token == "" {
		return fmt.Errorf("the launcher gives %.60q for rank 0's address", master)
	}
	j.Master, j.Token = master, j.Token+token
	return nil
}

func (j *joining) announce(ctx context.Context, nodes []int) (err error) {
	addr := j.Addr
	switch {
	case addr.IsValid():
	case nodes != nil && slices.Min(nodes) == slices.Max(nodes):
		addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	default:
		if addr, err = hostAddr(ctx); err != nil {
			return err
		}
	}
	if err := j.listen(ctx, netip.AddrPortFrom(addr, 0).String()); err != nil {
		return err
	}
	return j.launcher.Put(ctx, masterKey, j.masters[0].Addr().String()+","+rand.Text())
}

// hostAddr picks the address by which other hosts most likely know this one.
func hostAddr(ctx context.Context) (netip.Addr, error) {
	var own []netip.Addr
	for _, a := range hostaddr.Global() {
		if a.Interface.Flags&net.FlagRunning != 0 {
			own = append(own, a.Addr())
		}
	}
	if len(own) == 0 {
		return netip.Addr{}, errors.New("this host has no address that others could dial; set VERBLINE_GROUP_ADDR")
	}
	if name, err := os.Hostname(); err == nil && len(own) > 1 {
		named, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
		for _, addr := range named {
			if slices.Contains(own, addr.Unmap()) {
				return addr.Unmap(), nil
			}
		}
	}
	return own[0], nil
}

// rollCall waits in the launcher's barrier. That never says who is missing, so
// each rank shows its presence to its own host by holding an abstract name.
func rollCall(ctx context.Context, client *pmi.Client, nodes []int) error {
	job := sha256.Sum256([]byte(client.Job()))
	name := func(rank int) string { return fmt.Sprintf("@verbline/group/%x/%d", job[:16], rank) }
	if runtime.GOOS == "linux" {
		session.present, _ = net.Listen("unix", name(client.Rank()))
	}
	err := client.Barrier(ctx)
	switch {
	case session.present == nil:
		return err
	case err == nil:
		return session.present.Close()
	case ctx.Err() == nil || nodes == nil:
		return err
	}
	var missing []int
	for rank, node := range nodes {
		if node != nodes[client.Rank()] {
			continue
		}
		if conn, err := net.Dial("unix", name(rank)); err == nil {
			conn.Close()
		} else {
			missing = append(missing, rank)
		}
	}
	if missing == nil {
		return fmt.Errorf("a rank on another host never came, and the ranks beside it can name it: %w", err)
	}
	return &MissingError{missing, ctx.Err()}
}
