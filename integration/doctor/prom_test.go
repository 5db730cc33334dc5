//go:build kernel

package doctor_test

import (
	"slices"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
	"github.com/verbline/verbline/prom"
)

func TestKernelMetricsComeFromSysfs(t *testing.T) {
	guest.Require(t)
	node, err := verbline.Open(verbline.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	if err := node.WatchDevices(); err != nil {
		t.Fatal(err)
	}
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(prom.NewCollector(node))
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var up float64
	var counters []string
	for _, family := range families {
		for _, m := range family.GetMetric() {
			switch family.GetName() {
			case "verbline_port_up":
				up += m.GetGauge().GetValue()
			case "verbline_hardware_total":
				counters = append(counters, m.GetLabel()[1].GetValue())
			}
		}
	}
	if up != 1 || !slices.Contains(counters, "completer_retry_err") {
		t.Errorf("%v ports are up, and the device counts %v", up, counters)
	}
}
