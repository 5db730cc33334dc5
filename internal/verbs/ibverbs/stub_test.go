//go:build linux && cgo

package ibverbs

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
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
