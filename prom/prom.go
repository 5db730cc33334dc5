// Package prom exports a [verbline.Node]'s statistics to Prometheus.
//
//	prometheus.MustRegister(prom.NewCollector(node))
//
// To export several Nodes from one registry, give each a label with
// [prometheus.WrapRegistererWith]. docs/guides/operations.md lists the metrics.
package prom

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/quota"
)

// A collector is a [prometheus.Collector] that reads a Node at each scrape.
type collector struct {
	stats func() verbline.Stats
	sysfs string // the mount point
	descs map[*metric]*prometheus.Desc
}

// NewCollector returns a collector for node. It opens no device: those that the
// Node has not opened have no metrics. It may outlive the Node.
func NewCollector(node *verbline.Node) prometheus.Collector {
	return newCollector(node.Stats, "/sys")
}

func newCollector(stats func() verbline.Stats, sysfs string) *collector {
	c := &collector{stats: stats, sysfs: sysfs, descs: map[*metric]*prometheus.Desc{}}
	for _, m := range metrics {
		c.descs[m] = prometheus.NewDesc("verbline_"+m.name, m.help, strings.Fields(m.labels), nil)
	}
	return c
}

// Describe implements [prometheus.Collector].
func (c *collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		descs <- desc
	}
}

// Collect implements [prometheus.Collector].
func (c *collector) Collect(out chan<- prometheus.Metric) {
	s, stats := scrape{c, out}, c.stats()
	s.connections(stats)
	for _, d := range stats.Devices {
		s.device(d)
		s.ports(d.Name)
	}
	for _, g := range stats.Quota {
		s.quota(g)
	}
	// rate() misses the first event of a series that does not start at zero.
	for _, kind := range report.Kinds {
		if _, seen := stats.Events[verbline.EventKind(kind)]; !seen {
			s.put(events, 0, string(kind))
		}
	}
	for kind, n := range stats.Events {
		s.put(events, float64(n), string(kind))
	}
	s.put(droppedEvents, float64(stats.DroppedEvents))
}

// A scrape is one call of Collect.
type scrape struct {
	*collector
	out chan<- prometheus.Metric
}

func (s scrape) put(m *metric, value float64, labels ...string) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(m.name, "_total") {
		kind = prometheus.CounterValue
	}
	for i, label := range labels {
		labels[i] = strings.ToValidUTF8(label, "\uFFFD") // the kernel's names are bytes
	}
	s.out <- prometheus.MustNewConstMetric(s.descs[m], kind, value, labels...)
}

func (s scrape) connections(stats verbline.Stats) {
	for _, p := range stats.Paths {
		path := p.Path.String()
		s.put(dials, float64(p.Dials), path)
		s.put(accepts, float64(p.Accepts), path)
		// Package net's connections are not followed, and a zero would mislead.
		if p.Path == verbline.PathSHM || p.Path == verbline.PathRDMA {
			s.put(connections, float64(p.Open), path)
			s.put(readBytes, float64(p.BytesRead), path)
			s.put(writtenBytes, float64(p.BytesWritten), path)
			s.put(queuedBytes, float64(p.SendQueue), path, "send")
			s.put(queuedBytes, float64(p.RecvQueue), path, "recv")
			s.put(blockedWriters, float64(p.BlockedWriters), path)
		}
	}
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA} {
		for _, reason := range report.Reasons {
			if !slices.ContainsFunc(stats.Fallbacks, func(f verbline.FallbackStats) bool {
				return f.Path == path && f.Reason == verbline.Reason(reason)
			}) {
				s.put(fallbacks, 0, path.String(), string(reason))
			}
		}
	}
	for _, f := range stats.Fallbacks {
		s.put(fallbacks, float64(f.Count), f.Path.String(), string(f.Reason))
	}
	s.put(failedDials, float64(stats.FailedDials))
	s.put(sharedBytes, float64(stats.SharedBytes))
}

func (s scrape) device(d verbline.DeviceStats) {
	s.put(cqs, float64(d.CQs), d.Name)
	s.put(cqEntries, float64(d.CQEntries), d.Name)
	s.put(cqReserved, float64(d.CQReserved), d.Name)
	s.put(pollers, float64(d.Pollers), d.Name)
	s.put(qps, float64(d.QPs), d.Name)
	s.put(pinnedBytes, float64(d.PinnedBytes), d.Name)
	s.put(workRequests, float64(d.WorkRequests), d.Name)
	s.put(completions, float64(d.Completions), d.Name)
	s.put(driverCalls, float64(d.DriverCalls), d.Name)
	for name, n := range d.Counters {
		s.put(hardware, float64(n), d.Name, name)
	}
}

func (s scrape) quota(g verbline.QuotaStats) {
	for _, u := range g.Usage {
		labels := []string{g.Group, u.Device, u.Resource.String()}
		s.put(quotaUse, float64(u.Use), labels...)
		s.put(quotaPeak, float64(u.Peak), labels...)
		s.put(quotaRefusals, float64(u.Refusals), labels...)
		if u.Limit != quota.Max {
			s.put(quotaLimit, float64(u.Limit), labels...)
		}
	}
}
