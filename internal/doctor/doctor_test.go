//go:build linux

package doctor

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/verbs"
)

const shm, fabric, tcp = verbline.PathSHM, verbline.PathRDMA, verbline.PathTCP

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A fakeDriver has devices that cannot carry data.
type fakeDriver struct {
	usable  []verbs.DeviceInfo
	refusal error
}

func (d fakeDriver) Devices() ([]verbs.DeviceInfo, error) { return d.usable, nil }
func (d fakeDriver) Open(string) (verbs.Device, error)    { return nil, d.refusal }
func (d fakeDriver) OpenCM() (verbs.CM, error)            { return nil, d.refusal }

// fakeHost returns a host whose kernel lists the given devices.
func fakeHost(t *testing.T, driver fakeDriver, devices ...string) host {
	class := t.TempDir()
	for _, name := range devices {
		must(t, os.Mkdir(filepath.Join(class, name), 0o755))
	}
	return host{driver, class, cgroup.System(t.TempDir()), func() (int64, bool) { return 0, false }, nil}
}

func openNode(t *testing.T, config verbline.Config) *verbline.Node {
	node, err := verbline.Open(config)
	must(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func examine(t *testing.T, h host, config verbline.Config, address string) *Report {
	return h.examine(t.Context(), openNode(t, config), Options{Network: "tcp", Address: address, Timeout: time.Minute})
}

func softAddr() netip.Addr {
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))})
}

func expectWorking(t *testing.T, r *Report, healthy bool, want ...verbline.Path) {
	t.Helper()
	var got []verbline.Path
	for _, p := range r.Paths {
		if p.Works {
			got = append(got, p.Path)
		}
	}
	if !slices.Equal(got, want) || r.Healthy() != healthy {
		t.Fatalf("want %v working and healthy %v, have %+v", want, healthy, r)
	}
}

// expectCheck wants exactly one check of this name and level, with each text.
func expectCheck(t *testing.T, checks []Check, name string, level Level, texts ...string) {
	t.Helper()
	found := slices.DeleteFunc(slices.Clone(checks), func(c Check) bool {
		return c.Name != name || c.Level != level ||
			slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(c.Detail, text) })
	})
	if len(found) != 1 {
		t.Errorf("want one %s %s with %q, have %+v", name, level, texts, checks)
	}
}

func TestNoAdapterIsHealthy(t *testing.T) {
	r := examine(t, fakeHost(t, fakeDriver{}), verbline.Config{}, "")
	expectWorking(t, r, true, shm, tcp)
	expectCheck(t, r.Checks, "device", Note, "VERBLINE_SOFT_ROCE")
}

func TestExcludedPathsAreNotJudged(t *testing.T) {
	h := fakeHost(t, fakeDriver{refusal: verbs.ErrNoLibrary}, "mlx5_0")
	expectWorking(t, examine(t, h, verbline.Config{Paths: []verbline.Path{tcp}}, ""), true, tcp)
}

func TestObstaclesAreNamedOnce(t *testing.T) {
	for name, refusal := range map[string]error{
		"library": verbs.ErrNoLibrary, "provider": verbs.ErrNoProvider, "device": verbs.ErrNoDevice, "permission": verbs.ErrNoPermission,
	} {
		h := fakeHost(t, fakeDriver{refusal: fmt.Errorf("%w; the remedy", refusal)}, "mlx5_0", "mlx5_1")
		r := examine(t, h, verbline.Config{}, "")
		expectWorking(t, r, false, shm, tcp)
		expectCheck(t, r.Checks, name, Problem, "the remedy")
		if len(r.Devices) != 2 || r.Devices[0].Usable {
			t.Errorf("devices: %+v", r.Devices)
		}
	}
}

func TestOthersDevicesAreOnlyAWarning(t *testing.T) {
	driver := fakeDriver{usable: []verbs.DeviceInfo{{Name: "mlx5_1"}}, refusal: verbs.ErrNoDevice}
	r := examine(t, fakeHost(t, driver, "mlx5_0", "mlx5_1"), verbline.Config{}, "")
	expectCheck(t, r.Checks, "device", Warning) // mlx5_0
	expectCheck(t, r.Checks, "device", Problem) // the connection manager
}

func TestPathsAreProvedByUse(t *testing.T) {
	h := fakeHost(t, fakeDriver{})
	r := examine(t, h, verbline.Config{SoftRoCE: softAddr(), RetryCount: new(0)}, "")
	expectWorking(t, r, true, shm, fabric, tcp)
	expectCheck(t, r.Checks, "settings", Warning, "VERBLINE_RETRY_COUNT")

	r = examine(t, h, verbline.Config{SoftRoCE: softAddr(), Limits: "shm conn=0; soft0 qp=0"}, "")
	expectWorking(t, r, false, tcp)
	expectCheck(t, r.Checks, "shm", Problem, "conn")
	expectCheck(t, r.Checks, "rdma", Problem, "soft0", "qp")
}

func TestDialSaysWhyNotTheOthers(t *testing.T) {
	at := softAddr()
	l, err := (&verbline.ListenConfig{Node: openNode(t, verbline.Config{SoftRoCE: at})}).Listen(t.Context(), "tcp", at.String()+":0")
	must(t, err)
	defer l.Close()
	plain, err := net.Listen("tcp", at.String()+":0")
	must(t, err)
	defer plain.Close()

	for _, c := range []struct {
		address string
		paths   []verbline.Path
		want    string
	}{
		{l.Addr().String(), nil, "shm rdma=not_needed tcp=not_needed"},
		{l.Addr().String(), []verbline.Path{fabric, tcp}, "rdma soft0 shm=not_allowed tcp=not_needed"},
		{plain.Addr().String(), nil, "tcp shm=no_listener rdma=no_listener"},
		{plain.Addr().String(), []verbline.Path{shm}, "failed shm=no_listener rdma=not_allowed tcp=not_allowed"},
	} {
		r := examine(t, fakeHost(t, fakeDriver{}), verbline.Config{SoftRoCE: softAddr(), Paths: c.paths}, c.address)
		got := strings.TrimSpace(r.Dial.Path.String() + " " + r.Dial.Device)
		if !r.Healthy() {
			got = "failed"
		}
		for _, p := range r.Dial.Passed {
			got += fmt.Sprintf(" %s=%s", p.Path, p.Reason)
		}
		if got != c.want {
			t.Errorf("got %q, want %q: %+v", got, c.want, r)
		}
	}
}

func TestPorts(t *testing.T) {
	addrs := []netip.Addr{netip.MustParseAddr("192.0.2.1")}
	down := Device{Name: "mlx5_0", Transport: infiniBand, Ports: []Port{{Number: 1}}}
	bare := Device{Name: "mlx5_1", Transport: roce, Ports: []Port{{Number: 1, Active: true, Interface: "eth1"}}}
	good := Device{Name: "mlx5_2", Transport: roce, Ports: []Port{{Number: 1, Active: true, MTU: 1024, Addresses: addrs}}}

	checks := checkPorts([]Device{down, bare})
	expectCheck(t, checks, "port", Problem, "mlx5_0", "subnet manager")
	expectCheck(t, checks, "address", Problem, "eth1")
	checks = checkPorts([]Device{down, good})
	expectCheck(t, checks, "port", Warning, "mlx5_0")
	expectCheck(t, checks, "mtu", Note, "1024")
}

func TestMemlock(t *testing.T) {
	for limit, level := range map[int64]Level{0: Problem, native.IdlePinned - 1: Problem, 64 << 10: Warning, 8 << 20: OK} {
		c := checkMemlock(limit, true, nil, 2047)
		if c.Level != level || strings.Contains(c.Detail, "LimitMEMLOCK") == (level == OK) {
			t.Errorf("a limit of %d: %+v", limit, c)
		}
	}
}

func TestMemlockCountsAnAdaptersQueues(t *testing.T) {
	count := func(devices ...verbs.DeviceInfo) (conns int64) {
		_, text, _ := strings.Cut(checkMemlock(8<<20, true, devices, 2047).Detail, "about ")
		_, err := fmt.Sscan(text, &conns)
		must(t, err)
		return conns
	}
	rxe, mlx5 := verbs.DeviceInfo{Name: "rxe0"}, verbs.DeviceInfo{Name: "mlx5_0", Driver: "mlx5_core"}
	if without, with := count(rxe), count(rxe, mlx5); with < 1 || with > without*2/3 {
		t.Errorf("room for %d connections on Soft-RoCE, and %d on mlx5", without, with)
	}
	expectCheck(t, []Check{checkMemlock(24<<10, true, []verbs.DeviceInfo{mlx5}, 2047)}, "memlock", Problem, "0 idle connections on mlx5_0")
}

func TestCgroup(t *testing.T) {
	for _, c := range []struct {
		limits string
		level  Level
		text   string
	}{
		{"mlx5_0 hca_handle=max hca_object=max\nother hca_handle=0 hca_object=0", OK, "no RDMA limit"},
		{"mlx5_0 hca_handle=2 hca_object=max", OK, "hca_handle=2"},
		{"mlx5_0 hca_handle=1 hca_object=max", Problem, "--cgroup /pod mlx5_0 hca_handle=max"},
		{"mlx5_0 hca_handle=max hca_object=12", Problem, "hca_object=max"},
		{"mlx5_0 hca_handle=max hca_object=50", Warning, "10 in use"},
		{"mlx5_0 hca_handle=max hca_object=5000", OK, "hca_object=5000"},
		{"mlx5_0 nonsense", Note, "cannot be read"},
	} {
		root := t.TempDir()
		for name, text := range map[string]string{
			"proc/self/mountinfo":     "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw\n",
			"proc/self/cgroup":        "0::/pod/app\n",
			"cg/cgroup.controllers":   "rdma\n",
			"cg/pod/rdma.max":         c.limits,
			"cg/pod/rdma.current":     "mlx5_0 hca_handle=1 hca_object=10\n",
			"cg/pod/app/cgroup.procs": "",
		} {
			must(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
			must(t, os.WriteFile(filepath.Join(root, name), []byte(text), 0o644))
		}
		expectCheck(t, checkCgroup(cgroup.System(root), []Device{{Name: "mlx5_0"}}), "cgroup", c.level, c.text)
	}
}

func TestMTUsAreComparedAsRoCEUsesThem(t *testing.T) {
	for _, c := range []struct {
		here, there int
		level       Level
	}{{1500, 1500, OK}, {9000, 4192, OK}, {9000, 4191, Warning}, {1500, 1119, Warning}} {
		if got := checkMTUs(c.here, c.there); got.Level != c.level {
			t.Errorf("%+v: %+v", c, got)
		}
	}
}

func TestPeersMTUShowsInItsSegmentSize(t *testing.T) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, 1460)
		}), err)
	}}
	l, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	conn, err := net.Dial("tcp", l.Addr().String())
	must(t, err)
	defer conn.Close()
	if here, there, ok := linkMTUs(conn.(*net.TCPConn)); !ok || here <= 1500 || there != 1500 {
		t.Errorf("%d here and %d there", here, there)
	}
}
