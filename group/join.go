package group

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/pmi"
)

const (
	joinTimeout = 2 * time.Minute
	// loopbackDepth is how many messages a rank without a mesh may send itself.
	loopbackDepth = 64
)

// Join waits for all the ranks, and returns this one's membership.
//
// Unless config places it, a process finds its rank in the first of these:
//
//   - RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as torchrun or a
//     Kubernetes indexed job sets them.
//   - PMI-1, as MPICH's mpiexec and Slurm's srun --mpi=pmi2 offer it. A process
//     can join this way once.
//   - With neither, it is a group of one.
//
// Join waits until the deadline of ctx, or two minutes if there is none, and
// then returns a [*MissingError]. If one rank cannot join, the others fail with
// a [*RankError] that carries its reason. The group does not keep ctx.
func Join(ctx context.Context, config Config) (*Group, error) {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, joinTimeout)
		defer cancel()
	}
	g, err := join(ctx, config, os.Getenv)
	if err != nil {
		return nil, fmt.Errorf("join group: %w", err)
	}
	return g, nil
}

// joining is the state of a Join.
type joining struct {
	Config
	addrChosen bool // the user has set Addr or Network
	launcher   *pmi.Client
	masters    []net.Listener // rank 0's, until everyone has come
	control    *controlConns
	features   features // those that every rank has
}

func join(ctx context.Context, config Config, getenv func(string) string) (_ *Group, err error) {
	j := new(joining)
	if j.Config, err = config.complete(getenv); err != nil {
		return nil, err
	}
	if j.Node == nil {
		if j.Node, err = verbline.Default(); err != nil {
			return nil, err
		}
	}
	defer func() { closeAll(j.masters) }()
	j.addrChosen = j.Addr.IsValid()
	if j.Size == 0 {
		if err := j.askLauncher(ctx, getenv); err != nil {
			return nil, err
		}
	}
	g := &Group{
		rank: j.Rank, size: j.Size, launcher: j.launcher, peers: slices.Repeat([]int{-1}, j.Size),
		loopback: make(chan []byte, loopbackDepth), closed: make(chan struct{}),
	}
	g.inbox.lock.Init()
	g.inbox.deliveries = make(chan delivery, j.Size)
	j.control = newControlConns(j.Rank, j.Size)
	if err := j.form(ctx, g); err != nil {
		j.control.fail(err)
		j.control.close()
		_ = g.release()
		return nil, err
	}
	if g.membership == nil {
		j.control.close()
	}
	return g, nil
}

// form takes the ranks through three rounds: they come, they say whom they
// have met on their host, and they say where they listen.
func (j *joining) form(ctx context.Context, g *Group) error {
	key, err := j.assemble(ctx)
	if err != nil {
		return err
	}
	// If a neighbour has given up, the next round brings its reason.
	abandoned := j.share(ctx, g, key)
	if abandoned != nil && !errors.Is(abandoned, mesh.ErrAbandoned) {
		return abandoned
	}
	if abandoned != nil || j.Size == 1 || len(g.locals) == j.Size {
		_, err := j.control.exchange(ctx, []byte{0})
		return cmp.Or(err, abandoned)
	}
	lc := verbline.ListenConfig{Node: j.Node, Net: &net.ListenConfig{KeepAliveConfig: j.keepAlive()}}
	listener, err := lc.Listen(ctx, "tcp", netip.AddrPortFrom(j.Addr, 0).String())
	if err != nil {
		return err
	}
	listeners, fabric := []net.Listener{listener}, findFabric(j.Node)
	if !j.addrChosen && j.features&featureFabricAddrs != 0 {
		listeners = append(listeners, fabric.listen(ctx, j.Addr)...)
	}
	addrs, err := j.exchangeAddresses(ctx, listeners)
	if err != nil {
		closeAll(listeners)
		return err
	}
	// No timeout: a slow rank is not a lost one, and Send's context bounds the wait.
	dialer := verbline.Dialer{Node: j.Node, Net: &net.Dialer{KeepAliveConfig: j.keepAlive()}}
	g.remotes = newRemotes(g, credentials{j.Rank, j.Size, key}, dialer, fabric, addrs, listeners)
	g.membership = newMembership(g, j.control)
	return nil
}

func closeAll(listeners []net.Listener) {
	for _, listener := range listeners {
		listener.Close()
	}
}

// assemble makes the control connections, and returns the job's key once everyone has come.
func (j *joining) assemble(ctx context.Context) ([]byte, error) {
	b, part := credentials{j.Rank, j.Size, []byte(j.Token)}, []byte{byte(ownFeatures)}
	if j.Rank == 0 {
		part = append([]byte(rand.Text()[:saltBytes]), part...)
	}
	switch {
	case j.Rank > 0:
		if err := j.reachMaster(ctx, b); err != nil {
			return nil, err
		}
	case j.Size > 1:
		if err := j.listenAsMaster(ctx); err != nil {
			return nil, err
		}
		admitting, stop := context.WithCancel(context.Background())
		var admissions sync.WaitGroup
		defer admissions.Wait()
		defer stop()
		for _, listener := range j.masters {
			serve(admitting, listener, &admissions, j.Size+64, func(conn net.Conn) { j.admit(admitting, b, conn) })
		}
	}
	parts, err := j.control.exchange(ctx, part)
	if err != nil {
		return nil, err
	}
	j.features = commonFeatures(parts)
	return sign(b.secret, []byte("key"), parts[0]), nil
}

func (j *joining) admit(ctx context.Context, b credentials, conn net.Conn) {
	s, admitted := j.control, -1
	err := within(ctx, conn, func() error {
		return b.answer(conn, func(rank int) bool {
			if s.add(rank, conn) {
				admitted = rank
			}
			return admitted >= 0
		})
	})
	if admitted >= 0 {
		s.read(admitted, conn)
	} else if ctx.Err() == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.refusal = err
	}
}

// listenAsMaster listens where the other ranks will dial rank 0.
func (j *joining) listenAsMaster(ctx context.Context) error {
	if j.masters != nil { // the launcher has been told of one
		return nil
	}
	_, port, _ := net.SplitHostPort(j.Master)
	own := net.JoinHostPort(j.Addr.String(), port)
	if j.Addr.IsValid() && j.Network == "" {
		return j.listen(ctx, own)
	}
	// A pod's name appears some time after the pod.
	err := j.listen(ctx, j.Master)
	for isDNSError(err) && pause(ctx, time.Second) {
		err = j.listen(ctx, j.Master)
	}
	// Master may be on a network other than that for messages. It may also be a
	// Service, or a name that only this host takes for loopback.
	if j.Network == "" || isDNSError(err) {
		return err
	}
	if err == nil {
		if addrOf(j.masters[0]).IsLoopback() && addrOf(j.masters[0]) != j.Addr {
			_ = j.listen(ctx, own) // ranks on this host do not need it
		}
		return nil
	}
	if !errors.Is(err, syscall.EADDRINUSE) {
		err = j.listen(ctx, own)
	}
	return err
}

func isDNSError(err error) bool {
	_, ok := errors.AsType[*net.DNSError](err)
	return ok
}

func addrOf(listener net.Listener) netip.Addr {
	return listener.Addr().(*net.TCPAddr).AddrPort().Addr().Unmap()
}

func (j *joining) listen(ctx context.Context, address string) error {
	lc := net.ListenConfig{KeepAliveConfig: j.keepAlive()}
	listener, err := lc.Listen(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("%w; rank 0 needs a free MASTER_PORT, and MASTER_ADDR or VERBLINE_GROUP_ADDR must be an address of its host", err)
	}
	if j.masters = append(j.masters, listener); !j.Addr.IsValid() {
		j.Addr = addrOf(listener)
	}
	return nil
}

// reachMaster keeps dialling rank 0, which may not have started yet.
func (j *joining) reachMaster(ctx context.Context, b credentials) error {
	var last error
	dialer := net.Dialer{Timeout: greetTimeout, KeepAliveConfig: j.keepAlive()}
	for wait := 2 * time.Millisecond; ; wait = min(2*wait, 250*time.Millisecond) {
		conn, err := dialer.DialContext(ctx, "tcp", j.Master)
		if err == nil {
			if err = within(ctx, conn, func() error { return b.greet(conn, 0) }); err == nil {
				if !j.Addr.IsValid() {
					j.Addr = conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
				}
				j.control.add(0, conn)
				j.control.read(0, conn)
				return nil
			}
			if !transient(err) {
				return fmt.Errorf("greeting rank 0 at %s: %w", j.Master, err)
			}
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		if !pause(ctx, wait) {
			return &MissingError{[]int{0}, fmt.Errorf("%w (%s)", ctx.Err(), last.Error())}
		}
	}
}

// transient reports whether a greeting failed without a word from the peer, as it
// does behind a proxy whose server is not up yet.
func transient(err error) bool {
	return slices.ContainsFunc([]error{io.EOF, syscall.ECONNRESET, syscall.EPIPE, context.DeadlineExceeded, context.Canceled},
		func(target error) bool { return errors.Is(err, target) })
}

// keepAlive has TCP notice a silent host about as soon as RDMA does.
func (j *joining) keepAlive() net.KeepAliveConfig {
	step := max(j.Node.Config().PeerTimeout/6, time.Second)
	return net.KeepAliveConfig{Enable: true, Idle: 2 * step, Interval: step, Count: 4}
}
