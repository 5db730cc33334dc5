package verbline_test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/conntest"
)

var differentialSeeds = flag.Int("seeds", 40, "how many sequences TestSameAsAKernelSocket runs on each path")

// TestSameAsAKernelSocket makes the same seeded calls on a kernel socket and on
// a fast path, and compares all that a program can observe. Each allowance in
// this file is listed in docs/reference/differences.md.
func TestSameAsAKernelSocket(t *testing.T) {
	for name, open := range map[string]func(*testing.T) *site{
		"shm":  func(t *testing.T) *site { return newSite(t, shm, tcp) },
		"rdma": func(t *testing.T) *site { return newSite(t, rdma, tcp) },
		"unix": func(t *testing.T) *site {
			return listenOn(t, openNode(t, configFor(shm, tcp)), "unix", filepath.Join(t.TempDir(), "s"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := open(t)
			for seed := range uint64(*differentialSeeds) {
				kernel, err := net.Dial(s.listener.Addr().Network(), s.address)
				check(t, err)
				want := play(seed, kernel, s.accept(t), true)
				a, b := s.pair(t, s.Config().Paths[0])
				got := play(seed, a, b, false)
				for i := range want {
					if got[i] != want[i] {
						t.Fatalf("seed %d, after\n\t%s\nthe kernel gave\n\t%s\nand %s gave\n\t%s", seed, strings.Join(want[:i], "\n\t"), want[i], name, got[i])
					}
				}
			}
		})
	}
}

// A player is one end of a connection, with what its program knows.
type player struct {
	net.Conn
	peer   *player
	kernel bool
	unix   bool

	unread                    []byte // what the peer has written and this end has not read
	readShut, writeShut       bool
	readExpired, writeExpired bool
	closed                    bool
}

const (
	stepsPerSeed = 40
	// maxUnread keeps a kernel socket's bytes in the reader's memory, where a reset spares them.
	maxUnread = 32 << 10
	// pipelineSize is what a program may write before it reads. TCP holds more than this.
	pipelineSize = 3 << 19
	hang         = 20 * time.Second
)

// play makes the calls of one seed, and returns a line for each.
func play(seed uint64, a, b net.Conn, kernel bool) (log []string) {
	defer a.Close()
	defer b.Close()
	random := rand.New(rand.NewPCG(seed, 0))
	unix := a.LocalAddr().Network() == "unix"
	ends := [2]*player{{Conn: a, kernel: kernel, unix: unix}, {Conn: b, kernel: kernel, unix: unix}}
	ends[0].peer, ends[1].peer = ends[1], ends[0]
	for step := range stepsPerSeed {
		i, choice, size := random.IntN(2), random.IntN(100), random.IntN(1<<random.IntN(15))
		p, data := ends[i], conntest.Pattern(byte(step), size)
		var line string
		switch {
		case choice < 30:
			line = p.write(data[:min(size, maxUnread-len(p.peer.unread))])
		case choice < 60:
			line = p.read(size)
		case choice < 70:
			line = p.peek()
		case choice < 72:
			line = p.pipeline()
		case choice < 78:
			p.readExpired = size%3 == 0
			line = fmt.Sprint("read deadline passed ", p.readExpired, ": ", observe(p.SetReadDeadline(deadline(p.readExpired, hang))))
		case choice < 84:
			p.writeExpired = size%3 == 0
			line = fmt.Sprint("write deadline passed ", p.writeExpired, ": ", observe(p.SetWriteDeadline(deadline(p.writeExpired, hang))))
		case choice < 88:
			time.Sleep(time.Duration(size) * 100 * time.Nanosecond)
			line = "pause"
		case choice < 93:
			line = p.closeWrite()
		case choice < 95:
			line = p.closeRead()
		default:
			line = p.close()
		}
		log = append(log, fmt.Sprintf("%c: %s", 'a'+i, line))
	}
	return log
}

func deadline(expired bool, otherwise time.Duration) time.Time {
	if expired {
		return time.Now().Add(-time.Second)
	}
	return time.Now().Add(otherwise)
}

// observe describes an error by all that programs test it for.
func observe(err error) string {
	if err == nil || err == io.EOF { //nolint:errorlint // it must be bare
		return fmt.Sprint(err)
	}
	op, ok := err.(*net.OpError) //nolint:errorlint // programs assert the type
	if !ok {
		return fmt.Sprintf("%T %v", err, err)
	}
	for _, known := range []error{net.ErrClosed, os.ErrDeadlineExceeded, syscall.EPIPE, syscall.ECONNRESET} {
		if errors.Is(err, known) {
			return fmt.Sprint(op.Op, ": ", known, ", timeout ", op.Timeout())
		}
	}
	return err.Error()
}

func (p *player) write(data []byte) string {
	_ = p.SetWriteDeadline(deadline(p.writeExpired, hang))
	if p.peer.closed && !p.closed && !p.writeShut && !p.writeExpired {
		return p.writeToClosedPeer()
	}
	n, err := p.Write(data)
	p.peer.unread = append(p.peer.unread, data[:n]...)
	return fmt.Sprint("write ", len(data), ": ", n, " ", observe(err))
}

// writeToClosedPeer allows for how many writes succeed, which on a network depends on time.
func (p *player) writeToClosedPeer() string {
	_, first := p.Write([]byte{1})
	err := first
	for start := time.Now(); err == nil && time.Since(start) < hang; time.Sleep(time.Millisecond) {
		_, err = p.Write([]byte{1})
	}
	_, empty := p.Write(nil)
	return fmt.Sprint("write to a closed peer: ", observe(first), ", then ", observe(err), ", and with no bytes ", observe(empty))
}

// read reads up to size bytes, and makes one more call if it runs out of bytes.
func (p *player) read(size int) string {
	_ = p.SetReadDeadline(deadline(p.readExpired, hang))
	want := p.unread[:min(size, len(p.unread))]
	got := make([]byte, len(want))
	n, err := io.ReadFull(p, got)
	for start := time.Now(); p.readShut && n < len(got) && !errors.Is(err, net.ErrClosed) && !p.readExpired && time.Since(start) < hang; {
		var more int
		more, err = io.ReadFull(p, got[n:]) // after CloseRead, EOF can overtake bytes on a network
		n += more
	}
	p.unread = p.unread[n:]
	if err == nil && (size == 0 || size > n) {
		if !p.readExpired && !p.atEnd() {
			_ = p.SetReadDeadline(time.Now().Add(200 * time.Microsecond))
		}
		_, err = p.Read(make([]byte, min(size, 1)))
	}
	return fmt.Sprint("read ", size, ": ", n, " intact ", bytes.Equal(got[:n], want[:n]), " ", observe(err))
}

func (p *player) atEnd() bool { return p.readShut || p.peer.writeShut || p.peer.closed }

// peek is a connection pool's probe. It waits only for what is known to be under way.
func (p *player) peek() string {
	_ = p.SetReadDeadline(deadline(p.readExpired, hang))
	raw, err := p.Conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return "peek: " + observe(err)
	}
	if p.readShut {
		return "no peek after CloseRead"
	}
	buffer := make([]byte, 16)
	var n int
	var failed error
	err = raw.Read(func(fd uintptr) bool {
		n, _, failed = syscall.Recvfrom(int(fd), buffer, syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
		return n >= min(len(p.unread), len(buffer)) || len(p.unread) == 0 && !p.atEnd()
	})
	return fmt.Sprintf("peek: %x %v %s", buffer[:max(n, 0)], failed, observe(err))
}

// pipeline writes much before the peer reads any of it.
func (p *player) pipeline() string {
	if p.unix || p.writeShut || p.closed || p.writeExpired || p.peer.closed || p.peer.readShut || p.peer.readExpired {
		return "no pipeline"
	}
	return p.write(conntest.Pattern(1, pipelineSize)) + "; " + p.peer.read(len(p.peer.unread))
}

// halfClose allows for the ENOTCONN that Linux gives once a connection is over.
func halfClose(err error) string {
	if errors.Is(err, syscall.ENOTCONN) {
		err = nil
	}
	return observe(err)
}

func (p *player) closeWrite() string {
	if p.readShut {
		return "no second half-close" // Linux would answer later bytes with a reset
	}
	p.writeShut = true
	return "close write: " + halfClose(conntest.CloseWrite(p.Conn))
}

func (p *player) closeRead() string {
	if p.writeShut || p.unix {
		return "no second half-close"
	}
	p.readShut = true
	return "close read: " + halfClose(p.Conn.(interface{ CloseRead() error }).CloseRead())
}

// close allows for the reset that the kernel sends if bytes are unread, by reading them.
func (p *player) close() string {
	if p.kernel && !p.closed {
		_ = p.SetReadDeadline(time.Now().Add(hang))
		_, _ = io.ReadFull(p, p.unread)
	}
	p.closed = true
	return "close: " + observe(p.Close())
}
