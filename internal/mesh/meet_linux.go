package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/units"
)

// A Meeting is where the ranks of one host find each other. All of them try to
// take one abstract socket name, and those who fail connect to the one who did.
// Reaching it is the proof that they can share memory.
type Meeting struct {
	invitation Invitation
	leader     int
	bell       *os.File
	rope       int

	toLeader door // a guest's

	listener *net.UnixListener // the leader's
	dismiss  context.CancelFunc
	ushers   sync.WaitGroup
	mu       sync.Mutex
	guests   map[int]guest // by rank
}

type guest struct {
	door
	rope int
}

// Meet finds the leader on this host, or becomes it. Once every rank's Meet has
// returned, those with the same Leader call Build. The caller closes the Meeting.
func Meet(ctx context.Context, invitation Invitation) (*Meeting, error) {
	bell, rope, err := newBell()
	if err != nil {
		return nil, err
	}
	m := &Meeting{invitation: invitation, leader: invitation.Rank, bell: bell, rope: rope}
	addr := &net.UnixAddr{Net: "unixpacket", Name: invitation.name()}
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if err = m.lead(addr); errors.Is(err, unix.EADDRINUSE) {
			err = m.visit(ctx, addr)
		}
		// The leader may not be listening yet, or be swamped.
		if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.EAGAIN) || ctx.Err() != nil {
			break
		}
		time.Sleep(pause)
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Leader returns the rank that took the name.
func (m *Meeting) Leader() int { return m.leader }

func (m *Meeting) visit(ctx context.Context, addr *net.UnixAddr) error {
	conn, err := net.DialUnix(addr.Net, nil, addr)
	if err != nil {
		return err
	}
	m.toLeader = door{m.invitation, conn}
	if err := m.toLeader.checkUser(); err != nil {
		return err
	}
	if err := m.toLeader.send(ctx, knock, m.rope); err != nil {
		return err
	}
	m.leader, _, err = m.toLeader.receive(ctx, admit, 0)
	return err
}

func (m *Meeting) lead(addr *net.UnixAddr) error {
	listener, err := net.ListenUnix(addr.Net, addr)
	if err != nil {
		return err
	}
	ctx, dismiss := context.WithCancel(context.Background())
	m.listener, m.dismiss, m.guests = listener, dismiss, map[int]guest{}
	m.ushers.Go(func() {
		defer listener.Close() // so that nobody waits on a leader that cannot accept
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			m.ushers.Go(func() {
				if !m.usher(ctx, door{m.invitation, conn}) {
					conn.Close()
				}
			})
		}
	})
	return nil
}

// usher reports whether it has admitted a guest.
func (m *Meeting) usher(ctx context.Context, d door) bool {
	if d.checkUser() != nil {
		return false
	}
	rank, fds, err := d.receive(ctx, knock, 1)
	if err != nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, taken := m.guests[rank]; taken || d.send(context.Background(), admit) != nil {
		closeAll(fds)
		return false
	}
	m.guests[rank] = guest{d, fds[0]}
	return true
}

func (m *Meeting) stopAdmitting() {
	if m.listener != nil {
		m.listener.Close()
		m.dismiss()
		m.ushers.Wait()
	}
}

// Build makes the mesh of ranks, which all give in the same order and with the
// same plan. A rank's place in that order is its number as a peer.
func (m *Meeting) Build(ctx context.Context, ranks []int, plan Plan) (*Mesh, error) {
	obtain := m.fetch
	if m.listener != nil {
		obtain = m.provide
	}
	segment, ropes, err := obtain(ctx, ranks, int(plan.Total()))
	var bells *bells
	if err == nil {
		bells, err = newBells(m.bell, ropes)
	}
	var mesh *Mesh
	if err == nil {
		if mesh, err = newMesh(plan, slices.Index(ranks, m.invitation.Rank), segment, bells); err != nil {
			bells.watch.Close()
		}
	}
	if err != nil {
		closeAll(ropes)
		if segment != nil {
			_ = segment.Close()
		}
		return nil, err
	}
	m.bell = nil
	return mesh, nil
}

// provide makes the segment and hands it out. Its results are the caller's to
// close, even beside an error.
func (m *Meeting) provide(ctx context.Context, ranks []int, size int) (segment *pool.Segment, ropes []int, err error) {
	m.stopAdmitting()
	for _, rank := range ranks {
		g, met := m.guests[rank]
		if rank == m.leader {
			g.rope = m.rope
		} else if !met {
			return nil, ropes, fmt.Errorf("rank %d claims to share this host, but never came to its socket", rank)
		}
		fd, err := unix.FcntlInt(uintptr(g.rope), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, ropes, explain(ctx, err)
		}
		ropes = append(ropes, fd)
	}
	segment, file, err := pool.Create("verbline-group", size, size)
	if err != nil {
		return nil, ropes, fmt.Errorf("cannot make a shared segment of %s: %w", units.Bytes(int64(size)), err)
	}
	defer file.Close()
	// One guest at a time: descriptors in flight count against ulimit -n.
	for _, rank := range ranks {
		if g, ok := m.guests[rank]; ok && err == nil {
			err = g.serve(ctx, int(file.Fd()), ropes)
		}
	}
	return segment, ropes, err
}

func (g guest) serve(ctx context.Context, segment int, ropes []int) error {
	if err := g.send(ctx, memory, segment); err != nil {
		return err
	}
	for some := range slices.Chunk(ropes, maxFiles) {
		if err := g.send(ctx, rope, some...); err != nil {
			return err
		}
	}
	_, _, err := g.receive(ctx, attached, 0)
	return err
}

// fetch is the other end of provide.
func (m *Meeting) fetch(ctx context.Context, ranks []int, size int) (segment *pool.Segment, ropes []int, err error) {
	_, fds, err := m.toLeader.receive(ctx, memory, 1)
	if err != nil {
		return nil, nil, err
	}
	file := os.NewFile(uintptr(fds[0]), "segment")
	defer file.Close()
	if segment, err = pool.Attach(file, size); err != nil {
		return nil, nil, err
	}
	for len(ropes) < len(ranks) {
		if _, fds, err = m.toLeader.receive(ctx, rope, min(maxFiles, len(ranks)-len(ropes))); err != nil {
			return segment, ropes, err
		}
		ropes = append(ropes, fds...)
	}
	return segment, ropes, m.toLeader.send(ctx, attached)
}

// Close ends the meeting, once. A mesh that it built lives on.
func (m *Meeting) Close() {
	m.stopAdmitting()
	for _, g := range m.guests {
		g.conn.Close()
		_ = unix.Close(g.rope)
	}
	if m.toLeader.conn != nil {
		m.toLeader.conn.Close()
	}
	if m.bell != nil {
		m.bell.Close()
	}
	_ = unix.Close(m.rope)
}
