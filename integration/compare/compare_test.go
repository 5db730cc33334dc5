//go:build linux

package main

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
)

func TestMain(m *testing.M) { child.Main(m, main) }

// One row of each kind that needs no other project's program. The figures are
// not judged, only their presence.
func TestMeasuresProfilesAndDraws(t *testing.T) {
	const rows = `stream, 64 B round trip, to Unix|remote read|1 caller, rate|8 processes of 1 caller, p99|redis.*rate|one CPU, stream, rate|millisecond, CPU|^10 busy.*memory|beside 10 busy|idle, shm, memory|^dial|send, work requests`
	dir := t.TempDir()
	jsonFile, svgFile := filepath.Join(dir, "figures.json"), filepath.Join(dir, "chart.svg")
	if err := command(t.Context(), []string{"-rows", rows, "-rounds", "1", "-length", "1ms", "-json", jsonFile}); err != nil {
		t.Fatal(err)
	}
	rep, err := readReport(jsonFile, regexp.MustCompile(""))
	if err != nil || len(rep.Rows) != 17 {
		t.Fatalf("%d rows, %v", len(rep.Rows), err)
	}
	for _, v := range rep.Rows {
		if v.Ours.Median <= 0 || v.Status == noPeer {
			t.Errorf("no figure: %+v", v)
		}
	}

	if err := command(t.Context(), []string{"-from", jsonFile, "-svg", svgFile}); err != nil {
		t.Fatal(err)
	}
	svg, _ := os.ReadFile(svgFile)
	var chart struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal(svg, &chart); err != nil || !slices.Contains(chart.Texts, "gRPC, 1 caller, rate") || bytes.Contains(svg, []byte("NaN")) {
		t.Errorf("%v in\n%s", err, svg)
	}

	if err := command(t.Context(), []string{"-rows", "allocations, shm stream", "-rounds", "2", "-length", "1ms", "-profile", dir}); err != nil {
		t.Fatal(err)
	}
	if profiles, _ := filepath.Glob(filepath.Join(dir, "*.pprof")); len(profiles) != 4 {
		t.Errorf("two ends in two rounds left %v", profiles)
	}
}

func TestJudge(t *testing.T) {
	rounds := func(values ...float64) (o outcome) {
		for _, v := range values {
			o.Rounds = append(o.Rounds, figures{p50: v, rate: v})
		}
		return o
	}
	all := results{"ours": rounds(90, 4, 3), "two": rounds(2), "eight": rounds(8), "broken": {Error: "crashed"}}
	for _, c := range []struct {
		metric metric
		target target
		peers  string
		ratio  float64
		want   status
	}{
		{rate, atLeast(2), "two", 2, met},
		{rate, atLeast(1), "two eight", 0.5, missed}, // the best peer has the highest rate,
		{p50, atMost(1), "eight two", 2, missed},     // or the lowest time
		{p50, atMost(1), "eight absent", 0.5, met},
		{p50, faster(2), "eight", 2, met},
		{p50, faster(0.95), "two", 0.5, missed},
		{p50, atMost(4), "", 0, met},
		{p50, atMost(3.9), "", 0, missed},
		{p50, target{}, "two", 2, ""},
		{p50, atMost(9), "absent", 0, noPeer},
		{p50, atMost(9), "two broken", 0, failed},
	} {
		r := row{metric: c.metric, target: c.target, ours: &trial{name: "ours"}}
		for name := range strings.FieldsSeq(c.peers) {
			r.peers = append(r.peers, &trial{name: name})
		}
		v := r.judge(all)
		rep := report{Rows: []verdict{v}}
		rep.print(io.Discard)
		if v.Ratio != c.ratio || v.Status != c.want || rep.failure() != nil != (c.want == failed) {
			t.Errorf("%+v: got %v, %q", c, v.Ratio, v.Status)
		}
	}
}

func TestPlacementsAreComparedWithThemselves(t *testing.T) {
	rounds := func(near, far int, scale float64) (o outcome) {
		for where, n := range map[placement]int{nearCPUs: near, farCPUs: far, unplaced: 1} {
			for range n {
				cost := map[placement]float64{nearCPUs: 1, farCPUs: 4, unplaced: 2}[where]
				o.Rounds, o.Placements = append(o.Rounds, figures{p50: scale * cost}), append(o.Placements, where)
			}
		}
		return o
	}
	r := row{name: "trip", metric: p50, target: atMost(1), ours: &trial{name: "ours"}, peers: []*trial{{name: "peer"}}, byPlacement: true}
	for want, all := range map[string]results{
		"trip, near 0.5 met; trip, far 0.5 met; ":            {"ours": rounds(3, 6, 1), "peer": rounds(6, 3, 2)},
		"trip, near 0.5 too few rounds; trip, far 0.5 met; ": {"ours": rounds(2, 6, 1), "peer": rounds(6, 3, 2)},
		"trip, far 0.5 met; ":                                {"ours": rounds(0, 6, 1), "peer": rounds(6, 3, 2)},
		"trip 2 MISSED; ":                                    {"ours": rounds(2, 6, 1), "peer": rounds(6, 2, 2)},
	} {
		got := ""
		for _, v := range r.verdicts(all) {
			got += fmt.Sprintf("%s %g %s; ", v.title(), v.Ratio, v.Status)
		}
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	for trips, want := range map[[2]time.Duration]placement{{100, 120}: nearCPUs, {500, 400}: farCPUs, {100, 500}: unplaced, {0, 100}: unplaced} {
		if got := placementOf(trips[0], trips[1]); got != want {
			t.Errorf("%v is %q, want %q", trips, got, want)
		}
	}
}

func TestPooledP99WeighsRoundsByTheirCalls(t *testing.T) {
	round := func(calls int64, slow int) *spread {
		times := new(bench.Histogram)
		for i := range int(calls) {
			if i < slow {
				times.Add(time.Second)
			} else {
				times.Add(time.Millisecond)
			}
		}
		return spreadOf(times, calls)
	}
	rare, common := pooledP99([]*spread{round(10, 5), round(990, 0)}), pooledP99([]*spread{round(10, 0), round(990, 20)})
	if rare < 0.9e6 || rare > 1.1e6 || common < 0.9e9 {
		t.Errorf("with 5 slow calls in 1,000: %g ns; with 20: %g ns", rare, common)
	}
}

func TestReadsPeersOutput(t *testing.T) {
	const ucxHeading = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
	for _, c := range []struct {
		pattern, output string
		want            []float64
	}{
		{ucxResult, ucxHeading + " 100,158.953,177.460,177.460,5635.08,5635.08,5634,5635\n", []float64{158.953, 5635}},
		{ucxResult, ucxHeading, nil},
		{ucxResult, ucxHeading + "100,0.000,0.000,0.000,0.00,0.00,0,0\n", nil},
		{netpipeResult, "  0:      64 bytes   1000 times -->    632.49 Mbps in       0.77 usec\n", []float64{632.49}},
		{netpipeResult, "  0:      64 bytes   1000 times --> 1: vm\n   632.49 Mbps in       0.77 usec\n", []float64{632.49}},
		{rstreamResult, "name      bytes   xfers   iters   total       time     Gb/sec    usec/xfer\n" +
			"custom    64      1       100     12k         0.09s      0.00     431.25\n", []float64{431.25}},
		{perftestResult, " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n" +
			" 65536      10               7.51               6.25   \t\t   0.000100\n", []float64{6.25}},
	} {
		if got, err := findNumbers(c.output, c.pattern); !slices.Equal(got, c.want) || err != nil != (c.want == nil) {
			t.Errorf("got %v, %v from\n%s", got, err, c.output)
		}
	}
}

func TestRefuses(t *testing.T) {
	for line, want := range map[string]string{
		"-rows (":       "-rows",
		"-rows nothing": "no row matches",
		"-rows ^guests": "-guests",
		"-rounds 0":     "at least 1",
		"shm":           "unexpected argument",
	} {
		if err := command(t.Context(), strings.Fields(line)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", line, err)
		}
	}
}
