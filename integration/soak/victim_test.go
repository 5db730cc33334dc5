//go:build linux

// Package soak kills, stops and churns connections for a long time, and checks
// that nothing is lost in silence and nothing stays behind.
package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

const (
	// peerTimeout is short, so that an idle survivor on the software device soon probes.
	peerTimeout = 600 * time.Millisecond
	patience    = time.Minute
)

var pattern = conntest.Pattern(1, 4<<20)

// piece returns the nth write of every connection: of any size up to 1 MiB, and
// unlike its neighbours.
func piece(n int) []byte {
	random := rand.New(rand.NewPCG(uint64(n), 0))
	return pattern[random.IntN(3<<20):][:1+random.IntN(1<<random.IntN(21))]
}

// A victim is a process that echoes one connection until it is killed.
type victim struct {
	address  string
	listens  bool
	messages bool
}

func TestMain(m *testing.M) {
	child.Main(m, func() {
		var v victim
		if _, err := fmt.Sscan(os.Args[1], &v.address, &v.listens, &v.messages); err != nil {
			panic(err)
		}
		time.AfterFunc(2*patience, func() { os.Exit(1) })
		if err := v.run(); err != nil && v.listens && errors.Is(err, syscall.EADDRINUSE) {
			os.Exit(blocked)
		}
		select {} // only a kill may end it, or the survivor would rightly see a clean end
	})
}

// blocked is the status of a victim that found its predecessor's remains in the way.
const blocked = 3

func (v victim) run() error {
	var c net.Conn
	l, err := net.Listener(nil), error(nil)
	if !v.listens {
		c, err = verbline.Dial("tcp", v.address)
	} else if l, err = verbline.Listen("tcp", v.address); err == nil {
		c, err = l.Accept()
	}
	if err != nil {
		return err
	}
	held = append(held, c)
	return echo(c, v.messages)
}

// held keeps the victim's connection from being closed as garbage.
var held []io.Closer

func echo(c net.Conn, messages bool) error {
	if !messages {
		_, err := io.Copy(c, c)
		return err
	}
	ctx := context.Background()
	ch, err := verbline.NewChannel(ctx, c, verbline.ChannelConfig{})
	for message := []byte(nil); err == nil; {
		if message, err = ch.Recv(ctx, message); err == nil {
			err = ch.Send(ctx, message)
		}
	}
	return err
}

var errDamaged = errors.New("damaged data")

// converse sends up to count pieces and checks their echo. It returns how many
// came back whole, and the error that ended the reading.
func converse(ctx context.Context, c net.Conn, messages bool, count int) (int, error) {
	defer context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Unix(1, 0)) })()
	send := func(p []byte) error { _, err := c.Write(p); return err }
	receive := func(into []byte) ([]byte, error) { n, err := io.ReadFull(c, into); return into[:n], err }
	var closer io.Closer = c
	if messages {
		ch, err := verbline.NewChannel(ctx, c, verbline.ChannelConfig{})
		if err != nil {
			return 0, err
		}
		closer = ch
		send = func(p []byte) error { return ch.Send(ctx, p) }
		receive = func(into []byte) ([]byte, error) { return ch.Recv(ctx, into) }
	}
	var sending sync.WaitGroup
	defer sending.Wait()
	defer closer.Close()
	sending.Go(func() {
		for n := 0; n < count && send(piece(n)) == nil; n++ { //nolint:revive // send does the work
		}
	})
	buffer := make([]byte, 1<<20)
	for n := range count {
		want := piece(n)
		got, err := receive(buffer[:len(want)])
		if !bytes.HasPrefix(want, got) || len(got) < len(want) && (err == nil || messages && len(got) > 0) {
			return n, fmt.Errorf("%w: piece %d came back as %d of %d bytes, with %w", errDamaged, n, len(got), len(want), err)
		}
		if err != nil {
			return n, err
		}
	}
	return count, nil
}

// A survivor outlives one victim after another.
type survivor struct {
	path       verbline.Path
	node       *verbline.Node
	host       netip.Addr
	victimHost netip.Addr // the same for all, so that each restarts where the last died
}

func newSurvivor(t *testing.T, path verbline.Path) *survivor {
	s := &survivor{path: path, host: bench.RandomLoopback(), victimHost: bench.RandomLoopback()}
	config := verbline.Config{Paths: []verbline.Path{path}, PeerTimeout: peerTimeout, Linger: 10 * time.Millisecond}
	if path == verbline.PathRDMA {
		config.SoftRoCE = s.host
	}
	var err error
	if s.node, err = verbline.Open(config); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.node.Close() })
	for range 100 { // until it has opened all that first use opens
		if pieces, err := s.outlive(); err != nil {
			t.Fatal(err)
		} else if pieces > 0 {
			return s
		}
	}
	t.Fatal("no victim lives to echo anything")
	return nil
}

// outlive starts a victim, stops it or not, and kills it at a random moment from
// its start on. It returns how many pieces came back before.
func (s *survivor) outlive() (int, error) {
	v := victim{netip.AddrPortFrom(s.victimHost, 7).String(), rand.IntN(2) == 0, rand.IntN(2) == 0}
	alive, died := context.WithCancel(context.Background())
	defer died()
	connect := func() (net.Conn, error) { return s.dialUntil(alive, v.address) }
	if !v.listens {
		l, err := (&verbline.ListenConfig{Node: s.node}).Listen(alive, "tcp", netip.AddrPortFrom(s.host, 0).String())
		if err != nil {
			return 0, err
		}
		defer l.Close()
		context.AfterFunc(alive, func() { _ = l.Close() })
		v.address, connect = l.Addr().String(), l.Accept
	}
	// A soak starts too many victims to register each with the test.
	cmd := exec.Command(os.Args[0], fmt.Sprintf("%s %t %t", v.address, v.listens, v.messages))
	cmd.Env = append(os.Environ(), "VERBLINE_PATHS="+s.path.String())
	if s.path == verbline.PathRDMA {
		cmd.Env = append(cmd.Env, "VERBLINE_SOFT_ROCE="+s.victimHost.String())
	}
	cmd.Stderr = os.Stderr
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	connected := make(chan struct{})
	go func() {
		torment(cmd.Process, connected)
		_ = cmd.Wait()
		died()
	}()

	pieces, err := 0, error(nil)
	if c, failed := connect(); failed == nil {
		close(connected)
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		pieces, err = converse(ctx, c, v.messages, 1<<30)
		cancel()
		// A victim that a busy machine holds still for long enough counts as silent.
		if !errors.Is(err, errDamaged) && (errors.Is(err, syscall.ECONNRESET) || s.path == verbline.PathRDMA && errors.Is(err, syscall.ETIMEDOUT)) {
			err = nil
		}
	}
	<-alive.Done()
	if cmd.ProcessState.Exited() {
		return pieces, fmt.Errorf("%+v ended by itself with status %d", v, cmd.ProcessState.ExitCode())
	}
	if err != nil {
		err = fmt.Errorf("%v to %+v: after %d pieces: %w", s.path, v, pieces, err)
	}
	return pieces, err
}

func (s *survivor) dialUntil(ctx context.Context, address string) (net.Conn, error) {
	for {
		c, err := (&verbline.Dialer{Node: s.node}).DialContext(ctx, "tcp", address)
		if err == nil || ctx.Err() != nil {
			return c, err
		}
		time.Sleep(time.Millisecond)
	}
}

func torment(p *os.Process, connected <-chan struct{}) {
	setUp := patience
	if rand.IntN(4) == 0 {
		setUp = rand.N(30 * time.Millisecond) // may fall in the midst of connecting
	}
	select {
	case <-connected:
		time.Sleep(rand.N(time.Duration(1) << (10 + rand.IntN(16))))
	case <-time.After(setUp):
	}
	for range rand.IntN(3) {
		_ = p.Signal(syscall.SIGSTOP)
		time.Sleep(rand.N(5 * time.Millisecond))
		_ = p.Signal(syscall.SIGCONT)
		time.Sleep(rand.N(2 * time.Millisecond))
	}
	_ = p.Kill()
}
