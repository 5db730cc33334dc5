package selftest

import (
	"context"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// A faultyConn passes what it reads through a fault.
type faultyConn struct {
	*net.TCPConn
	fault fault
	read  int
}

// A fault may change p, which starts at offset in the stream, or end the stream.
type fault func(p []byte, offset int) (int, error)

func (c *faultyConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	if err != nil || c.fault == nil {
		return n, err
	}
	offset := c.read
	c.read += n
	return c.fault(p[:n], offset)
}

// suite returns a Suite whose server is behind a fault. TCP stands in for RDMA,
// since every interface works on it and a test can reach into its stream.
func suite(t *testing.T, f fault) Suite {
	node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{verbline.PathTCP}})
	if err != nil {
		t.Fatal(err)
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var server sync.WaitGroup
	server.Go(func() { _ = bench.Serve(t.Context(), node, l) })
	t.Cleanup(func() {
		server.Wait()
		_ = node.Close()
	})
	return Suite{Node: node, Length: 10 * time.Millisecond, Timeout: time.Minute, Dial: func(ctx context.Context) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", l.Addr().String())
		if err != nil {
			return nil, err
		}
		return &faultyConn{TCPConn: conn.(*net.TCPConn), fault: f}, nil
	}}
}

func runOne(t *testing.T, s Suite, name string) Result {
	for _, test := range tests {
		if test.name == name {
			return (&trial{Suite: s}).run(t.Context(), test)
		}
	}
	t.Fatalf("no test is named %s", name)
	return Result{}
}

func TestSoundPathPasses(t *testing.T) {
	results := suite(t, nil).Run(t.Context())
	for _, r := range results {
		if r.Outcome != Passed || r.Count == 0 {
			t.Errorf("%+v", r)
		}
	}
	if len(results) != Count() {
		t.Errorf("%d results", len(results))
	}
}

func TestDamageIsFound(t *testing.T) {
	// On TCP a Channel's own frames are in the stream too. Every header has a zero byte, so this spares them.
	flipData := func(p []byte, offset int) (int, error) {
		if offset > 0 && len(p) > 1000 && !slices.Contains(p[len(p)-150:len(p)-50], 0) {
			p[len(p)-100] ^= 4
		}
		return len(p), nil
	}
	// The answer to an atomic ends with the old value.
	flipLast := func(p []byte, offset int) (int, error) {
		if offset > 1000 {
			p[len(p)-1] ^= 4
		}
		return len(p), nil
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			s := suite(t, flipData)
			if test.name == "atomics" {
				s = suite(t, flipLast)
			}
			s.Length = time.Minute // the first fault ends it
			r := runOne(t, s, test.name)
			if r.Outcome != Failed || !strings.Contains(r.Detail, "damaged data") {
				t.Errorf("%+v", r)
			}
		})
	}
}

func TestEarlyEndIsFound(t *testing.T) {
	s := suite(t, func(p []byte, offset int) (int, error) {
		if offset > 0 {
			return 0, io.EOF
		}
		return len(p), nil
	})
	if r := runOne(t, s, "connection churn"); r.Outcome != Failed || !strings.Contains(r.Detail, "lost data") {
		t.Errorf("%+v", r)
	}
}

func TestSilentServerFailsOnce(t *testing.T) {
	s := Suite{Timeout: time.Millisecond, Dial: func(context.Context) (net.Conn, error) {
		near, _ := net.Pipe()
		return near, nil
	}}
	results := s.Run(t.Context())
	if results[0].Outcome != Failed || !strings.Contains(results[0].Detail, "no answer") || results[1].Outcome != NotRun {
		t.Errorf("%+v", results)
	}
}
