package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/units"
)

func newCatCommand() *cobra.Command {
	var listen, protocol string
	cmd := &cobra.Command{
		Use:   "cat {ADDR | --listen ADDR}",
		Short: "Join standard input and output to one connection",
		Long: `Cat copies standard input to one connection, and that connection to standard
output. It names the path on standard error. ADDR is HOST:PORT, or a socket
file if it has a slash.

The end of input closes the sending half, and cat ends once both directions
have. It does not wait for input from a terminal after a peer has sent data and
finished. If it fails or is interrupted, the peer sees an error and not an end,
except over a plain Unix socket or the valkey protocol.

With --protocol, the rdma path reaches programs that do not use Verbline: Valkey,
or any program under librspreload.so. A listener takes a list. Valkey's protocol
cannot close one half, so cat then goes on reading until the peer closes.`,
		Example: `  verbline cat --listen :9000 > copy.img
  verbline cat 192.0.2.7:9000 < disk.img
  tar c data | VERBLINE_PATHS=rdma verbline cat 192.0.2.7:9000    # no fallback
  printf 'PING\r\nQUIT\r\n' | verbline cat --protocol valkey 192.0.2.7:6379`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			addr, err := listenOrDial(listen, args)
			if err != nil {
				return err
			}
			if addr == "" {
				return usagef("give an address to dial, or --listen ADDR")
			}
			protocols, err := parseProtocols(protocol, listen != "")
			if err != nil {
				return err
			}
			return cat(cmd, addr, listen != "", protocols)
		},
	}
	cmd.Flags().StringVarP(&listen, "listen", "l", "", "accept one connection on `ADDR`")
	cmd.Flags().StringVar(&protocol, "protocol", "verbline", "speak `NAME` on the rdma path: verbline, valkey or rsocket")
	return cmd
}

// parseProtocols reads the value of --protocol, which only a listener may make a list.
func parseProtocols(list string, listen bool) (protocols []verbline.Protocol, _ error) {
	for name := range strings.SplitSeq(list, ",") {
		var p verbline.Protocol
		if err := p.UnmarshalText([]byte(name)); err != nil {
			return nil, usagef("--protocol: %v", err)
		}
		protocols = append(protocols, p)
	}
	if len(protocols) > 1 && !listen {
		return nil, usagef("--protocol: a dialer speaks one protocol; only --listen takes a list")
	}
	return protocols, nil
}

func cat(cmd *cobra.Command, addr string, listen bool, protocols []verbline.Protocol) error {
	network, err := networkOf(addr)
	if err != nil {
		return err
	}
	ctx, stderr := cmd.Context(), cmd.ErrOrStderr()
	var conn net.Conn
	if listen {
		conn, err = acceptOne(ctx, stderr, network, addr, protocols)
	} else {
		conn, err = (&verbline.Dialer{Protocol: protocols[0]}).DialContext(ctx, network, addr)
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(stderr, "connected %s\n", describe(conn))

	t := &transfer{conn: conn.(duplex), in: cmd.InOrStdin(), out: cmd.OutOrStdout()}
	if err := t.run(ctx, stderr); err != nil {
		// A plain Close would make a part pass for the whole. The fast paths
		// reset a connection whose process exits without closing it.
		if tcp, ok := conn.(*net.TCPConn); ok {
			_ = tcp.SetLinger(0)
		}
		return err
	}
	if err := conn.Close(); err != nil {
		return err
	}
	// Close may return before the end of the stream has reached the peer. Shutdown waits
	// for it, so that this process's exit does not look like a reset.
	node, err := verbline.Default()
	if err != nil {
		return err
	}
	return node.Shutdown(ctx)
}

func acceptOne(ctx context.Context, stderr io.Writer, network, addr string, protocols []verbline.Protocol) (net.Conn, error) {
	ln, err := (&verbline.ListenConfig{Protocols: protocols}).Listen(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	defer ln.Close()
	defer context.AfterFunc(ctx, func() { _ = ln.Close() })()
	announce(stderr, ln)
	return ln.Accept()
}

// describe names the peer, if it has a name, and the path.
func describe(conn net.Conn) string {
	text := "over " + verbline.PathOf(conn).String()
	if fast, ok := conn.(*verbline.Conn); ok && verbline.PathOf(conn) == verbline.PathRDMA {
		text += " (" + fast.Device() + ")"
	}
	if peer := conn.RemoteAddr(); peer != nil && strings.Trim(peer.String(), "@") != "" {
		text = "to " + peer.String() + " " + text
	}
	return clean(text)
}

// duplex is what the connections of every path have in common.
type duplex interface {
	io.ReadWriter
	CloseWrite() error
}

// A transfer copies both ways between a connection and two streams.
type transfer struct {
	conn           duplex
	in             io.Reader
	out            io.Writer
	sent, received atomic.Int64
}

// run returns when both directions have ended, or one has failed. It may leave
// a goroutine reading t.in, which nothing can interrupt.
func (t *transfer) run(ctx context.Context, stderr io.Writer) error {
	sending, receiving := make(chan error, 1), make(chan error, 1)
	go func(done chan<- error) {
		err := pump(t.conn, t.in, &t.sent)
		if err == nil {
			err = ctx.Err() // Ctrl-C also ends whatever feeds a pipeline
		}
		if err == nil {
			if err = t.conn.CloseWrite(); errors.Is(err, errors.ErrUnsupported) {
				err = nil // the peer is not told, and decides when the transfer ends
			}
		}
		done <- err
	}(sending)
	go func(done chan<- error) { done <- pump(t.out, t.conn, &t.received) }(receiving)

	file, _ := t.in.(*os.File)
	typed := file != nil && term.IsTerminal(int(file.Fd()))
	status, start := newStatusLine(stderr), time.Now()
	defer status.clear()
	ticker := time.NewTicker(250 * time.Millisecond)
	defer ticker.Stop()
	for sending != nil || receiving != nil {
		var err error
		select {
		case <-ctx.Done():
			err = context.Cause(ctx)
		case err = <-sending:
			sending = nil
		case err = <-receiving:
			if receiving = nil; typed && t.received.Load() > 0 {
				sending = nil
			}
		case <-ticker.C:
			// Stay out of the way of text that is typed or shown.
			if sent, received := t.sent.Load(), t.received.Load(); sent > 0 && !typed && received == 0 || received > 0 && !isTerminal(t.out) {
				status.show(t.progress(time.Since(start)))
			}
		}
		if err != nil {
			return err
		}
	}
	if status.shown {
		status.clear()
		fmt.Fprintln(stderr, t.progress(time.Since(start)))
	}
	return nil
}

func (t *transfer) progress(elapsed time.Duration) string {
	sent, received := t.sent.Load(), t.received.Load()
	return fmt.Sprintf("sent %s, received %s, %s", units.Bytes(sent), units.Bytes(received),
		units.Throughput(float64(sent+received)/elapsed.Seconds()))
}

// pump copies src to dst, and keeps count.
func pump(dst io.Writer, src io.Reader, count *atomic.Int64) error {
	_, err := io.CopyBuffer(countingWriter{dst, count}, struct{ io.Reader }{src}, make([]byte, 256<<10))
	return err
}

type countingWriter struct {
	w     io.Writer
	count *atomic.Int64
}

func (c countingWriter) Write(p []byte) (int, error) {
	n, err := c.w.Write(p)
	c.count.Add(int64(n))
	return n, err
}
