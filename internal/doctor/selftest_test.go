//go:build linux

package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/selftest"
)

func selfTest(t *testing.T, config verbline.Config, address string) *Report {
	options := Options{Network: "tcp", Address: address, Timeout: time.Minute, TestLength: 20 * time.Millisecond}
	return fakeHost(t, fakeDriver{refusal: os.ErrNotExist}).examine(t.Context(), openNode(t, config), options)
}

func expectPassed(t *testing.T, r *Report, peer string) {
	t.Helper()
	if !r.Healthy() || !r.Test.Passed || len(r.Test.Runs) != 1 || r.System.Kernel == "" {
		t.Fatalf("%+v with %+v", r, r.Test)
	}
	run := r.Test.Runs[0]
	if run.Device != "soft0" || run.Peer != peer || len(run.Results) != selftest.Count() {
		t.Errorf("%+v", run)
	}
	for _, result := range run.Results {
		if result.Outcome != selftest.Passed || result.Count == 0 {
			t.Errorf("%+v", result)
		}
	}
}

func TestSelfTestAlone(t *testing.T) {
	expectPassed(t, selfTest(t, verbline.Config{SoftRoCE: softAddr()}, ""), "")
}

func serveBench(t *testing.T, paths ...verbline.Path) string {
	at := softAddr()
	node := openNode(t, verbline.Config{SoftRoCE: at, Paths: paths})
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), "tcp", at.String()+":0")
	must(t, err)
	var server sync.WaitGroup
	server.Go(func() { _ = bench.Serve(t.Context(), node, l) })
	t.Cleanup(server.Wait)
	return l.Addr().String()
}

// A dial with the defaults would take shm.
func TestSelfTestAgainstBench(t *testing.T) {
	address := serveBench(t)
	expectPassed(t, selfTest(t, verbline.Config{SoftRoCE: softAddr()}, address), address)
}

func TestSelfTestNeverPassesWithoutRDMA(t *testing.T) {
	r := selfTest(t, verbline.Config{}, "")
	if r.Healthy() || r.Test.Passed || !strings.Contains(r.Test.Error, "no RDMA adapter") {
		t.Errorf("without a device: %+v", r.Test)
	}
	r = selfTest(t, verbline.Config{SoftRoCE: softAddr()}, serveBench(t, tcp))
	if results := r.Test.Runs[0].Results; r.Healthy() || results[0].Outcome != selftest.Failed || results[1].Outcome != selftest.NotRun {
		t.Errorf("against a server without RDMA: %+v", r.Test)
	}
}

func TestAdapterIsIdentified(t *testing.T) {
	h := fakeHost(t, fakeDriver{refusal: os.ErrPermission}, "mlx5_0")
	dir := filepath.Join(h.class, "mlx5_0")
	must(t, os.Mkdir(filepath.Join(dir, "device"), 0o755))
	must(t, os.Symlink("../../bus/pci/drivers/mlx5_core", filepath.Join(dir, "device/driver")))
	for name, text := range map[string]string{"fw_ver": "22.39.1002\n", "hca_type": "MT4125\n", "device/uevent": "DRIVER=mlx5_core\nPCI_ID=15B3:101D\n"} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	if d := examine(t, h, verbline.Config{}, "").Devices[0]; d.Driver != "mlx5_core" || d.Firmware != "22.39.1002" || d.Model != "MT4125 PCI 15b3:101d" {
		t.Errorf("%+v", d)
	}
}
