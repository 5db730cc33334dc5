//go:build linux && cgo

package ibverbs

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/verbs"
)

// useStub loads a fresh copy of testdata/stub.c in place of libibverbs.
func useStub(t *testing.T) {
	path := filepath.Join(t.TempDir(), "stub.so")
	if out, err := exec.Command("cc", "-shared", "-fPIC", "-o", path, "testdata/stub.c").CombinedOutput(); err != nil {
		t.Fatalf("build the stub library: %v\n%s", err, out)
	}
	library.loaded = false
	t.Cleanup(func() { library.loaded = false })
	if err := load(path); err != nil {
		t.Fatal(err)
	}
}

func TestRemovedDevicesAreFreedWithoutTheEnvironment(t *testing.T) {
	for setting, want := range map[string]string{"": "frees", "0": "leaks"} {
		if t.Setenv(allowDestroy, setting); setting == "" {
			os.Unsetenv(allowDestroy)
		}
		useStub(t)
		for pass := range 2 { // the second list shows what the first left behind
			if found, err := listDevices(); err != nil || pass == 1 && found[0].name != want {
				t.Errorf("with %s=%q the library lists %v, %v; want %q", allowDestroy, setting, found, err, want)
			}
		}
		if got := os.Getenv(allowDestroy); got != setting {
			t.Errorf("children would inherit %s=%s", allowDestroy, got)
		}
	}
}

// A stubDevice is the stub library's device, under a kernel driver's name.
type stubDevice struct {
	pd verbs.PD
	cq verbs.CQ
	qp verbs.QP
}

func openStub(t *testing.T, driver string) stubDevice {
	useStub(t)
	must(listDevices())
	device := must(openDevice(host(t.TempDir()), verbs.DeviceInfo{Name: must(listDevices())[0].name, Driver: driver, Transport: verbs.RoCE}))
	channel := must(device.CreateCompChannel())
	t.Cleanup(func() { must(0, errors.Join(channel.Close(), device.Close())) })
	d := stubDevice{pd: must(device.AllocPD()), cq: must(device.CreateCQ(100, channel, 0))}
	d.qp = must(d.pd.CreateQP(verbs.QPConfig{CQ: d.cq}))
	return d
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestOnlySafeProvidersResize(t *testing.T) {
	for driver, want := range map[string]error{"bnxt_en": errors.ErrUnsupported, "mlx5_core": unix.ENOMEM} {
		t.Run(driver, func(t *testing.T) {
			d := openStub(t, driver)
			if err := d.cq.Resize(200); !errors.Is(err, want) || d.cq.Size() != 100 {
				t.Errorf("Resize gave %v and size %d, want %v and the size that was asked for", err, d.cq.Size(), want)
			}
			if _, err := d.cq.Poll(make([]verbs.Completion, 1)); err != nil && driver == "bnxt_en" {
				t.Error("a poll reached the freed ring")
			}
		})
	}
}

func TestNoPollWhileERDMADestroysAQP(t *testing.T) {
	d := openStub(t, "erdma")
	closed := make(chan error, 1)
	go func() { closed <- d.qp.Close() }()
	var err error
	for len(closed) == 0 && err == nil {
		_, err = d.cq.Poll(make([]verbs.Completion, 1))
	}
	if err := errors.Join(err, <-closed); err != nil {
		t.Errorf("a poll ran during ibv_destroy_qp: %v", err)
	}
}

func TestRelaxedOrderingReachesTheProvider(t *testing.T) {
	d := openStub(t, "mlx5_core")
	segment := must(pool.Private(4096))
	defer segment.Close()
	const access = verbs.RemoteRead | verbs.RelaxedOrdering
	if got := verbs.Access(must(d.pd.RegisterMR(segment.Bytes(), access)).RKey()); got != access {
		t.Errorf("the provider got access %#x, want %#x", got, access)
	}
}

func TestECE(t *testing.T) {
	d := openStub(t, "mlx5_core")
	own := d.qp.ECE()
	if own != (verbs.ECE{Vendor: 0x15b3, Options: 3}) {
		t.Fatalf("the QP offers %+v", own)
	}
	for peer, want := range map[verbs.ECE]uint32{{Vendor: own.Vendor, Options: 2}: 2, {Vendor: 1, Options: 2}: 0, {}: 0} {
		if err := d.qp.SetECE(peer); err != nil || d.qp.ECE().Options != want {
			t.Errorf("with a peer's %+v the QP has %+v, want options %d: %v", peer, d.qp.ECE(), want, err)
		}
	}
}

func TestOmniPathMTUs(t *testing.T) {
	for code, want := range map[uint32]uint32{1: 1, 5: 5, 6: 6, 7: 6} { // 6 is 8192 bytes, and hfi1 takes 7 for the same
		if attr := (&qpAttr{pathMTU: code}).decode(verbs.StateRTR); mtuCode(attr.PathMTU) != want {
			t.Errorf("MTU code %d became %d bytes, which is code %d; want %d", code, attr.PathMTU, mtuCode(attr.PathMTU), want)
		}
	}
}
