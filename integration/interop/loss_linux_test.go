package interop

import (
	"io"
	"net/netip"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

// BenchmarkCallsUnderLoss makes 64-byte calls on the software device and on TCP,
// over a loopback interface that drops 1% of the packets in each direction.
func BenchmarkCallsUnderLoss(b *testing.B) {
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	must(run("nft add table ip loss", "nft add chain ip loss in { type filter hook input priority 0 ; }",
		"nft add rule ip loss in iif lo numgen random mod 100 0 drop"))
	b.Cleanup(func() { must(run("nft delete table ip loss")) })
	open := func(b *testing.B, path verbline.Path, addr string) *verbline.Node {
		node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{path}, SoftRoCE: netip.MustParseAddr(addr)})
		must(err)
		b.Cleanup(func() { _ = node.Close() })
		return node
	}
	for _, path := range []verbline.Path{verbline.PathRDMA, verbline.PathTCP} {
		b.Run(path.String(), func(b *testing.B) {
			l, err := (&verbline.ListenConfig{Node: open(b, path, "127.0.0.2")}).Listen(b.Context(), "tcp", "127.0.0.2:0")
			must(err)
			defer l.Close()
			client, err := (&verbline.Dialer{Node: open(b, path, "127.0.0.3")}).Dial("tcp", l.Addr().String())
			must(err)
			defer client.Close()
			server, err := l.Accept()
			must(err)
			defer server.Close()
			go func() { _, _ = io.Copy(struct{ io.Writer }{server}, struct{ io.Reader }{server}) }()

			// A fixed count, since a few early calls say nothing of how many will meet a loss.
			const calls = 2000
			request, reply := conntest.Pattern(1, 64), make([]byte, 64)
			for b.Loop() {
				for range calls {
					must(conntest.Call(client, request, reply))
				}
			}
			b.ReportMetric(float64(b.N*calls)/b.Elapsed().Seconds(), "calls/s")
		})
	}
}
