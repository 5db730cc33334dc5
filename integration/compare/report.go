//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/units"
)

// A report is the outcome of a run, as the JSON file holds it.
type report struct {
	Machine  string            `json:"machine"`
	Peers    map[string]string `json:"peers"`
	Settings []string          `json:"settings,omitempty"` // variables that move something off its defaults
	Rounds   int               `json:"rounds"`
	Length   string            `json:"length"`
	Rows     []verdict         `json:"rows"`
}

// A verdict is a measured row.
type verdict struct {
	Name      string    `json:"name"`
	Placement placement `json:"placement,omitempty"`
	Metric    metric    `json:"metric"`
	Ours      series    `json:"ours,omitzero"`
	Peer      series    `json:"peer,omitzero"`
	Ratio     float64   `json:"ratio,omitempty"` // of the medians
	Target    target    `json:"target,omitzero"`
	Status    status    `json:"status,omitempty"`
	Error     string    `json:"error,omitempty"`
}

type status string

const (
	met    status = "met"
	missed status = "MISSED"
	noPeer status = "no peer"
	tooFew status = "too few rounds"
	failed status = "FAILED"
)

// A series is one figure in every round.
type series struct {
	Label  string    `json:"label"`
	Median float64   `json:"median"` // but see pooledP99
	Rounds []float64 `json:"rounds"`
}

func newReport(p plan) report {
	var name unix.Utsname
	_ = unix.Uname(&name)
	model := runtime.GOARCH
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	if match := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpus); match != nil {
		model = string(match[1])
	}
	settings := slices.DeleteFunc(os.Environ(), func(v string) bool {
		return !regexp.MustCompile(`^(VERBLINE_(PATHS|EAGER|MAX|CQ|LIMITS|PEER|ACK)|UCX_|GO(MAXPROCS|GC|DEBUG)=)`).MatchString(v)
	})
	return report{
		Machine: fmt.Sprintf("%d CPUs of %s, Linux %s, %s", runtime.NumCPU(), model, unix.ByteSliceToString(name.Release[:]), runtime.Version()),
		Peers:   make(map[string]string), Settings: settings, Rounds: p.Rounds, Length: p.Length.String(),
	}
}

// notePeer records p's version, and reports whether it can run. Nil can.
func (rep *report) notePeer(ctx context.Context, p *peer) bool {
	if p == nil {
		return true
	}
	var path string
	for _, name := range slices.Backward(p.programs) {
		var err error
		if path, err = exec.LookPath(name); err != nil {
			rep.Peers[p.name] = fmt.Sprintf("%s is not on PATH; install %s", name, p.install)
			return false
		}
	}
	if rep.Peers[p.name] == "" {
		rep.Peers[p.name] = "installed"
		if target, err := filepath.EvalSymlinks(path); err == nil && p.version != nil {
			output, _ := program(ctx, filepath.Join(filepath.Dir(target), p.version[0]), p.version[1:]...).Output()
			if version := regexp.MustCompile(`\d+(\.\d+)+`).Find(output); version != nil {
				rep.Peers[p.name] = string(version)
			}
		}
	}
	return true
}

// judge sets r's figure beside the best of its peers', and its target.
func (r row) judge(all results) verdict {
	v := verdict{Name: r.name, Metric: r.metric, Target: r.target}
	for i, t := range append([]*trial{r.ours}, r.peers...) {
		o := all[t.name]
		if o.Error != "" {
			v.Status, v.Error = failed, t.name+": "+o.Error
			return v
		}
		if len(o.Rounds) == 0 {
			continue
		}
		s := series{Label: t.label}
		for _, f := range o.Rounds {
			s.Rounds = append(s.Rounds, f[r.metric])
		}
		if s.Median = bench.Median(s.Rounds); r.metric == p99 && o.Spreads != nil {
			s.Median = pooledP99(o.Spreads)
		}
		if i == 0 {
			v.Ours = s
		} else if v.Peer.Rounds == nil || s.Median > v.Peer.Median == r.metric.moreIsBetter() {
			v.Peer = s
		}
	}
	figure := v.Ours.Median
	if len(r.peers) > 0 {
		if v.Peer.Median <= 0 || figure <= 0 {
			v.Status = noPeer
			return v
		}
		if v.Ratio = figure / v.Peer.Median; r.target.Faster {
			v.Ratio = 1 / v.Ratio
		}
		figure = v.Ratio
	}
	switch goal := r.target; {
	case goal.AtLeast > 0 && figure < goal.AtLeast, goal.AtMost > 0 && figure > goal.AtMost:
		v.Status = missed
	case goal.AtLeast > 0, goal.AtMost > 0:
		v.Status = met
	}
	return v
}

func (rep report) print(w io.Writer) {
	fmt.Fprintf(w, "%s\nMedians and ranges of %d interleaved rounds of %s\n", rep.Machine, rep.Rounds, rep.Length)
	for _, name := range slices.Sorted(maps.Keys(rep.Peers)) {
		fmt.Fprintf(w, "%s: %s\n", name, rep.Peers[name])
	}
	for _, setting := range rep.Settings {
		fmt.Fprintln(w, setting)
	}
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, "\nROW\tVERBLINE\tRANGE\tPEER\tMEDIAN\tRANGE\tRATIO\tTARGET\tRESULT")
	counts := make(map[status]int)
	for _, v := range rep.Rows {
		fmt.Fprintf(columns, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n",
			v.title(), v.Ours.cells(v.Metric), v.Peer.Label, v.Peer.cells(v.Metric), v.ratio(), v.goal(), v.Status)
		counts[v.Status]++
	}
	_ = columns.Flush()
	fmt.Fprintf(w, "\n%d met, %d missed, %d without their peer, %d with too few rounds, %d failed\n",
		counts[met], counts[missed], counts[noPeer], counts[tooFew], counts[failed])
	fmt.Fprintf(w, "Near and far: a cache line's round trip between the two CPUs took less, or more, than %v.\n", farTrip)
	fmt.Fprintln(w, "On busy CPUs and for a socket beside connections, the p99 is that of all rounds' calls together.")
	fmt.Fprintln(w, `CPU, memory and allocations are of both ends together. "Software rdma" and "guests" say nothing about adapters.`)
}

// cells gives the median and the range, as two columns.
func (s series) cells(m metric) string {
	switch len(s.Rounds) {
	case 0:
		return "\t"
	case 1:
		return m.format(s.Median) + "\t"
	}
	return fmt.Sprintf("%s\t%s – %s", m.format(s.Median), m.format(slices.Min(s.Rounds)), m.format(slices.Max(s.Rounds)))
}

func (v verdict) ratio() string {
	switch {
	case v.Ratio == 0:
		return ""
	case v.Target.Faster:
		return units.Figures(v.Ratio) + "× as fast"
	}
	return units.Figures(v.Ratio) + "×"
}

func (v verdict) goal() string {
	sign, bound := "≥ ", v.Target.AtLeast
	if bound == 0 {
		sign, bound = "≤ ", v.Target.AtMost
	}
	switch {
	case bound == 0:
		return ""
	case v.Ratio != 0 || v.Status == noPeer || v.Status == tooFew || v.Status == failed:
		return fmt.Sprintf("%s%g", sign, bound)
	}
	return sign + v.Metric.format(bound)
}

// failure lists the measurements that failed.
func (rep report) failure() error {
	var texts []string
	for _, v := range rep.Rows {
		if v.Error != "" && !slices.Contains(texts, v.Error) {
			texts = append(texts, v.Error)
		}
	}
	if len(texts) == 0 {
		return nil
	}
	return errors.New(strings.Join(texts, "\n"))
}

// save writes the files that have names.
func (rep report) save(jsonFile, svgFile string) error {
	if jsonFile != "" {
		text, err := json.MarshalIndent(rep, "", " ")
		if err == nil {
			err = os.WriteFile(jsonFile, append(text, '\n'), 0o666)
		}
		if err != nil {
			return err
		}
	}
	if svgFile != "" {
		return os.WriteFile(svgFile, rep.chart(), 0o666)
	}
	return nil
}

func readReport(file string, chosen *regexp.Regexp) (rep report, err error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return rep, err
	}
	if err := json.Unmarshal(text, &rep); err != nil {
		return rep, fmt.Errorf("%s: %w", file, err)
	}
	rep.Rows = slices.DeleteFunc(rep.Rows, func(v verdict) bool { return !chosen.MatchString(v.Name) })
	return rep, nil
}
