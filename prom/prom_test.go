//go:build linux

package prom

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/quota"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// page scrapes a collector strictly, and lints the result.
func page(t *testing.T, c prometheus.Collector) string {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	must(t, registry.Register(c))
	w := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	text := w.Body.String()
	problems, err := promlint.New(strings.NewReader(text)).Lint()
	if w.Code != http.StatusOK || err != nil || len(problems) > 0 {
		t.Fatalf("status %d, %v, %v in:\n%s", w.Code, err, problems, text)
	}
	return text
}

func samples(text string) []string {
	return slices.DeleteFunc(strings.Split(strings.TrimSpace(text), "\n"), func(line string) bool { return line[0] == '#' })
}

// Every figure differs, so that one in the wrong metric shows.
func TestEveryMetric(t *testing.T) {
	sysfs := t.TempDir()
	for name, text := range map[string]string{
		"fw_ver": "1", "ports/1/link_layer": "Ethernet", "ports/1/state": "4: ACTIVE", "ports/1/phys_state": "5: LinkUp",
		"ports/1/rate": "100 Gb/sec (4X EDR)", "ports/1/counters/port_rcv_data": "100", "ports/1/counters/port_xmit_data": "200",
		"ports/2/link_layer": "Ethernet", "ports/2/state": "1: DOWN", "ports/2/phys_state": "3: Disabled", "ports/2/rate": "0 Gb/sec",
		"ports/2/counters/port_rcv_data": "N/A (no PMA)",
	} {
		name = filepath.Join(sysfs, "class/infiniband/mlx5_0", name)
		must(t, errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(text+"\n"), 0o644)))
	}
	got := page(t, newCollector(func() verbline.Stats {
		return verbline.Stats{
			Paths: []verbline.PathStats{
				{Path: verbline.PathRDMA, Dials: 1, Accepts: 2, Open: 3, BytesRead: 4, BytesWritten: 5, SendQueue: 28, RecvQueue: 29, BlockedWriters: 30},
				{Path: verbline.PathTCP, Dials: 6, Accepts: 7},
			},
			FailedDials: 8,
			Fallbacks:   []verbline.FallbackStats{{Path: verbline.PathRDMA, Reason: verbline.ReasonMemlock, Count: 9}},
			SharedBytes: 10,
			Devices: []verbline.DeviceStats{{
				Name: "mlx5_0", CQs: 11, CQEntries: 12, CQReserved: 13, Pollers: 14, QPs: 15, PinnedBytes: 16,
				WorkRequests: 17, Completions: 18, DriverCalls: 19, Counters: map[string]uint64{"packet_seq_err": 20, "odd\xff": 21},
			}},
			Quota: []verbline.QuotaStats{{Group: "/a", Usage: []quota.Usage{
				{Device: "mlx5_0", Resource: quota.QP, Use: 22, Peak: 23, Limit: 24, Refusals: 25},
				{Device: "mlx5_0", Resource: quota.MR, Limit: quota.Max},
			}}},
			Events:        map[verbline.EventKind]uint64{verbline.EventPortDown: 26},
			DroppedEvents: 27,
		}
	}, sysfs))
	want, err := os.ReadFile("testdata/metrics.txt")
	must(t, err)
	if got != string(want) {
		t.Errorf("testdata/metrics.txt differs from:\n%s", got)
	}

	docs, err := os.ReadFile("../docs/guides/operations.md")
	must(t, err)
	for _, m := range metrics {
		if !strings.Contains(got, "# TYPE verbline_"+m.name+" ") || !strings.Contains(string(docs), "`"+m.name+"`") {
			t.Errorf("%s is not exported, or not in the docs", m.name)
		}
	}
}

func TestLiveNode(t *testing.T) {
	at := netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))})
	node, err := verbline.Open(verbline.Config{SoftRoCE: at, Limits: "soft0 qp=9"})
	must(t, err)
	defer node.Close()
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), "tcp", at.String()+":0")
	must(t, err)
	want := []string{`verbline_qps{device="soft0"} 2`, `verbline_quota_limit{device="soft0",group="/",resource="qp"} 9`}
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA} {
		dialed, err := (&verbline.Dialer{Node: node, Paths: []verbline.Path{path}}).Dial("tcp", l.Addr().String())
		must(t, err)
		defer dialed.Close()
		accepted, err := l.Accept()
		must(t, err)
		defer accepted.Close()
		_, err = dialed.Write([]byte("hello"))
		must(t, err)
		_, err = io.ReadFull(accepted, make([]byte, 5))
		must(t, err)
		for name, n := range map[string]int{"dials_total": 1, "accepts_total": 1, "connections": 2, "read_bytes_total": 5} {
			want = append(want, fmt.Sprintf("verbline_%s{path=%q} %d", name, path, n))
		}
	}
	c := NewCollector(node)
	got := samples(page(t, c))
	for _, line := range want {
		if !slices.Contains(got, line) {
			t.Errorf("no %s in:\n%s", line, strings.Join(got, "\n"))
		}
	}
	must(t, node.Close())
	if got := samples(page(t, c)); !slices.Contains(got, `verbline_connections{path="rdma"} 0`) {
		t.Errorf("after Close:\n%s", strings.Join(got, "\n"))
	}
}
