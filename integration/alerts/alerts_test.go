//go:build linux

// Package alerts runs the alerting rules of the manual through promtool, on
// metrics that it scrapes from real Nodes.
package alerts

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/prom"
)

const page = "../../docs/guides/operations.md"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, config verbline.Config) *verbline.Node {
	node, err := verbline.Open(config)
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func listen(t *testing.T, node *verbline.Node) net.Listener {
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), "tcp", bench.RandomLoopback().String()+":0")
	check(t, err)
	return l
}

func dial(t *testing.T, node *verbline.Node, l net.Listener, want verbline.Path) net.Conn {
	t.Helper()
	c, err := (&verbline.Dialer{Node: node}).Dial("tcp", l.Addr().String())
	check(t, err)
	t.Cleanup(func() { _ = c.Close() })
	if got := verbline.PathOf(c); got != want {
		t.Fatalf("the dial took %v, want %v", got, want)
	}
	return c
}

// A scrape has the value of each series.
type scrape map[string]string

func scrapeOf(node *verbline.Node) scrape {
	registry, w := prometheus.NewRegistry(), httptest.NewRecorder()
	registry.MustRegister(prom.NewCollector(node))
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	s := scrape{}
	for line := range strings.Lines(w.Body.String()) {
		if i := strings.LastIndexByte(line, ' '); line[0] != '#' {
			s[line[:i]] = strings.TrimSpace(line[i:])
		}
	}
	return s
}

// awaitScrape scrapes until a series has the value.
func awaitScrape(t *testing.T, node *verbline.Node, series, value string) scrape {
	t.Helper()
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		s := scrapeOf(node)
		if s[series] == value {
			return s
		}
		if time.Since(start) > time.Minute {
			t.Fatalf("%s stays %q, want %s", series, s[series], value)
		}
	}
}

// The parts of promtool's format for tests that are used here. JSON is also YAML.
type (
	testFile struct {
		RuleFiles []string    `json:"rule_files"`
		Tests     []testGroup `json:"tests"`
	}
	testGroup struct {
		Interval string   `json:"interval"`
		Input    []series `json:"input_series"`
		Queries  []query  `json:"promql_expr_test"`
	}
	series struct {
		Series string `json:"series"`
		Values string `json:"values"`
	}
	query struct {
		Expr string   `json:"expr"`
		At   string   `json:"eval_time"`
		Want []sample `json:"exp_samples"`
	}
	sample struct {
		Labels string `json:"labels"`
		Value  int    `json:"value"`
	}
)

// firing maps a number of minutes after the change to the alerts that fire then.
type firing map[int][]string

// runPromtool plays one scrape for ten minutes and then the other, and asks
// promtool whether exactly the wanted alerts fire.
func runPromtool(t *testing.T, before, after scrape, want firing) child.Result {
	t.Helper()
	const minutes = 10
	text, err := os.ReadFile(page)
	check(t, err)
	rules := regexp.MustCompile("(?s)```yaml\n(groups:.*?)```").FindSubmatch(text)
	if rules == nil {
		t.Fatalf("%s has no rules", page)
	}

	group := testGroup{Interval: "1m"}
	for _, name := range slices.Sorted(maps.Keys(after)) {
		first, existed := before[name]
		if !existed {
			first = "_"
		}
		group.Input = append(group.Input, series{name, strings.TrimSpace(strings.Repeat(first+" ", minutes) + strings.Repeat(after[name]+" ", minutes))})
	}
	for minute, alerts := range want {
		q := query{Expr: `group by (alertname) (ALERTS{alertstate="firing"})`, At: fmt.Sprint(minutes+minute, "m")}
		for _, alert := range alerts {
			q.Want = append(q.Want, sample{fmt.Sprintf("{alertname=%q}", alert), 1})
		}
		group.Queries = append(group.Queries, q)
	}
	tests, err := json.Marshal(testFile{[]string{"rules.yml"}, []testGroup{group}})
	check(t, err)

	folder := t.TempDir()
	check(t, os.WriteFile(filepath.Join(folder, "rules.yml"), rules[1], 0o600))
	check(t, os.WriteFile(filepath.Join(folder, "tests.yml"), tests, 0o600))
	promtool := child.Run(t, child.Command(t, "../../.ci/tool", "promtool")).Expect(t, 0).Stdout
	return child.Run(t, child.Command(t, strings.TrimSpace(promtool), "test", "rules", filepath.Join(folder, "tests.yml")))
}

func expect(t *testing.T, before, after scrape, want firing) {
	t.Helper()
	runPromtool(t, before, after, want).Expect(t, 0, "SUCCESS")
}

func TestHealthyHostIsQuiet(t *testing.T) {
	node := open(t, verbline.Config{})
	before := scrapeOf(node)
	plain, err := net.Listen("tcp", bench.RandomLoopback().String()+":0")
	check(t, err)
	defer plain.Close()
	dial(t, node, plain, verbline.PathTCP)
	dial(t, node, listen(t, node), verbline.PathSHM)
	if got := node.Stats().Fallbacks; len(got) != 2 {
		t.Fatalf("want a fallback from each fast path, got %+v", got)
	}
	after := scrapeOf(node)
	// This is what a dial to another host adds.
	after[`verbline_fallbacks_total{path="shm",reason="not_local"}`] = "1"
	after[`verbline_fallbacks_total{path="rdma",reason="no_device"}`] = "1"
	expect(t, before, after, firing{0: nil, 6: nil})
}

func TestFirstFallbackAndFullQuotaFire(t *testing.T) {
	client := open(t, verbline.Config{Limits: "shm conn=1"})
	l, before := listen(t, open(t, verbline.Config{})), scrapeOf(client)
	dial(t, client, l, verbline.PathSHM)
	dial(t, client, l, verbline.PathTCP)
	after := scrapeOf(client)
	want := firing{-1: nil, 0: {"VerblineFallback", "VerblineQuotaNearlyFull"}, 6: {"VerblineQuotaNearlyFull"}}
	expect(t, before, after, want)

	// The alert would miss this fallback if its series did not start at zero.
	delete(before, `verbline_fallbacks_total{path="shm",reason="quota"}`)
	runPromtool(t, before, after, want).Expect(t, 1, "FAILED")
}

func TestFirstFaultFires(t *testing.T) {
	before := scrapeOf(open(t, verbline.Config{}))
	for _, kind := range []verbline.EventKind{verbline.EventPortDown, verbline.EventDeviceDown, verbline.EventConnFailed, verbline.EventRefused} {
		after := maps.Clone(before)
		after[fmt.Sprintf("verbline_events_total{kind=%q}", kind)] = "1"
		expect(t, before, after, firing{-1: nil, 0: {"VerblineFault"}, 6: nil})
	}
}

func TestBlockedWriterFires(t *testing.T) {
	const blocked = `verbline_blocked_writers{path="shm"}`
	node := open(t, verbline.Config{})
	l, before := listen(t, node), scrapeOf(node)
	writer := dial(t, node, l, verbline.PathSHM)
	reader, err := l.Accept()
	check(t, err)
	payload := bytes.Repeat([]byte{1}, 32<<20)
	go func() { _, _ = writer.Write(payload) }()
	stalled := awaitScrape(t, node, blocked, "1")
	expect(t, before, stalled, firing{4: nil, 5: {"VerblineWritersBlocked"}})

	_, err = io.CopyN(io.Discard, reader, int64(len(payload)))
	check(t, err)
	expect(t, stalled, awaitScrape(t, node, blocked, "0"), firing{-1: {"VerblineWritersBlocked"}, 0: nil})
}
