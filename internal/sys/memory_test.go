package sys

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/cgroup"
)

// fakeSystem has 64 MiB of memory and 32 MiB of swap left, and the given files.
func fakeSystem(t *testing.T, files map[string]string) cgroup.System {
	root := t.TempDir()
	base := map[string]string{
		"proc/meminfo":          "MemTotal: 1048576 kB\nMemAvailable:   65536 kB\nSwapFree:  32768 kB\n",
		"proc/self/mountinfo":   "1 0 0:1 / /cg rw - cgroup2 none rw\n",
		"proc/self/cgroup":      "0::/\n",
		"cg/cgroup.controllers": "memory\n",
	}
	for _, set := range []map[string]string{base, files} {
		for name, text := range set {
			name = filepath.Join(root, name)
			if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o700), os.WriteFile(name, []byte(text), 0o600)); err != nil {
				t.Fatal(err)
			}
		}
	}
	return cgroup.System(root)
}

func TestCheckMemoryNamesTheTighterLimit(t *testing.T) {
	for _, c := range []struct {
		files map[string]string
		room  int64
		names string
	}{
		{nil, 96 << 20, "this host has 96 MiB"},
		{map[string]string{"cg/memory.max": "1073741824", "cg/memory.current": "0"}, 96 << 20, "this host"},
		{map[string]string{"cg/memory.max": "8388608", "cg/memory.current": "4194304"}, 4 << 20, "cgroup"},
	} {
		system := fakeSystem(t, c.files)
		if err := checkMemory(system, c.room); err != nil {
			t.Errorf("%d bytes were refused: %v", c.room, err)
		}
		if err := checkMemory(system, c.room+1); !errors.Is(err, syscall.ENOMEM) || !strings.Contains(err.Error(), c.names) {
			t.Errorf("one byte more than %d gave %v, want ENOMEM and %q", c.room, err, c.names)
		}
	}
	if err := checkMemory(cgroup.System(t.TempDir()), 1<<50); err != nil {
		t.Errorf("a system that tells nothing refused: %v", err)
	}
}
