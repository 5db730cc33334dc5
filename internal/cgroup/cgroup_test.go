//go:build unix

package cgroup

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline/quota"
)

type files map[string]string

func system(t *testing.T, layers ...files) System {
	t.Helper()
	root, all := t.TempDir(), files{}
	for _, layer := range layers {
		maps.Copy(all, layer)
	}
	for name, text := range all {
		name = filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(text), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return System(root)
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one with %q", err, part)
	}
}

// rdma returns a cgroup's files, as the kernel prints them, with the given
// hca_object figures for rxe0.
func rdma(dir string, use int, limit any) files {
	return files{
		dir + "/rdma.max":     fmt.Sprintf("rxe1 hca_handle=max hca_object=max \nrxe0 hca_handle=1 hca_object=%v \n", limit),
		dir + "/rdma.current": fmt.Sprintf("rxe1 hca_handle=0 hca_object=0 \nrxe0 hca_handle=1 hca_object=%d \n", use),
	}
}

const mountV2 = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

var hostV2 = files{
	"proc/self/mountinfo":                mountV2,
	"proc/self/cgroup":                   "0::/pod/app\n",
	"sys/fs/cgroup/cgroup.controllers":   "cpu memory rdma\n",
	"sys/fs/cgroup/pod/app/cgroup.procs": "",
}

func TestExplain(t *testing.T) {
	const top = "sys/fs/cgroup"
	tests := map[string]struct {
		files      []files
		group      string
		use, limit int64
	}{
		"own limit":              {[]files{hostV2, rdma(top+"/pod", 9, 9), rdma(top+"/pod/app", 4, 4)}, "/pod/app", 4, 4},
		"a sibling fills parent": {[]files{hostV2, rdma(top+"/pod", 9, 9), rdma(top+"/pod/app", 4, 5)}, "/pod", 9, 9},
		"limit lowered":          {[]files{hostV2, rdma(top+"/pod", 9, "max"), rdma(top+"/pod/app", 4, 2)}, "/pod/app", 4, 2},
		"controller only above":  {[]files{hostV2, rdma(top+"/pod", 9, 9)}, "/pod", 9, 9},
		"limit out of sight":     {[]files{hostV2, rdma(top+"/pod", 8, 9)}, "", 0, 0},
		"nothing mounted":        {nil, "", 0, 0},
		"cgroup namespace":       {[]files{hostV2, rdma(top, 3, 3), {"proc/self/cgroup": "0::/\n"}}, "/", 3, 3},
		"version 1 beside 2": {[]files{rdma(top+"/rdma/pod", 3, 3), {
			"proc/self/mountinfo": "30 22 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n" +
				"31 22 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n32 22 0:28 / /sys/fs/cgroup/rdma rw - cgroup cgroup rw,rdma\n",
			"proc/self/cgroup": "0::/other\n5:cpu:/other\n4:rdma:/pod\n",
		}}, "/pod", 3, 3},
		"container without a namespace": {[]files{rdma("my cgroups/a:b", 1, "max"), rdma("my cgroups", 3, 3), rdma(".", 7, 7), {
			"proc/self/mountinfo": `31 22 0:28 / /my\040cgroups ro - cgroup cgroup rw,rdma` + "\n" +
				`32 31 0:28 /docker/f00 /my\040cgroups ro master:9 - cgroup cgroup rw,rdma` + "\n",
			"proc/self/cgroup": "4:rdma:/docker/f00/a:b\n",
		}}, "/docker/f00", 3, 3},
	}
	for name, test := range tests {
		err := system(t, test.files...).explain(fmt.Errorf("create QP: %w", syscall.EAGAIN), "rxe0", quota.QP)
		want := quota.LimitError{Group: test.group, Device: "rxe0", Resource: quota.HCAObject, Use: test.use, Limit: test.limit, Request: 1, Kernel: true}
		if got, ok := errors.AsType[*quota.LimitError](err); !ok || *got != want {
			t.Errorf("%s: got %v, want %v", name, err, &want)
		}
	}

	s := system(t, hostV2, rdma(top+"/pod", 0, 9))
	wantError(t, s.explain(syscall.EAGAIN, "rxe0", quota.HCAHandle), "kernel cgroup /pod refuses 1 more hca_handle on rxe0: limit is 1 and use is 1")
	wantError(t, s.explain(syscall.EAGAIN, "rxe1", quota.HCAHandle), "no cgroup visible here is at its limit")
	for _, other := range []error{nil, syscall.ENOMEM} {
		if got := s.explain(other, "rxe0", quota.HCAHandle); !errors.Is(got, other) {
			t.Errorf("%v became %v", other, got)
		}
	}
}

func TestLookup(t *testing.T) {
	s := system(t, hostV2, files{"proc/7/cgroup": "0::/pod\n", "proc/8/cgroup": "0::/../elsewhere\n", "sys/fs/elsewhere/x": ""})
	want, err := s.OfProcess("rdma", 7)
	if err != nil || want.Path != "/pod" || want.Dir != string(s)+"/sys/fs/cgroup/pod" {
		t.Fatalf("got %+v, %v", want, err)
	}
	for _, name := range []string{"/pod", "pod/", "/sys/fs/cgroup/pod", "/pod/app/.."} {
		if got, err := s.Named("rdma", name); got != want {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
	_, err = s.OfProcess("rdma", 8)
	wantError(t, err, "outside the part")
	_, err = s.OfProcess("rdma", 9)
	wantError(t, err, "no process 9")
	_, err = s.Named("rdma", "/po")
	wantError(t, err, "no cgroup")
	if _, err = s.OfProcess("hugetlb", 0); !errors.Is(err, ErrNoController) {
		t.Errorf("got %v, want ErrNoController", err)
	}
}

func named(t *testing.T, s System, name string) Cgroup {
	t.Helper()
	c, err := s.Named("rdma", name)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestPeakAndEvents(t *testing.T) {
	s := system(t, hostV2, rdma("sys/fs/cgroup/pod", 9, 10), rdma("sys/fs/cgroup/pod/app", 4, "max"), files{
		"sys/fs/cgroup/pod/app/rdma.peak":   "rxe0 index=1 future=x hca_handle=1 hca_object=6\n",
		"sys/fs/cgroup/pod/app/rdma.events": "rxe0 hca_handle.max=0 hca_handle.alloc_fail=0 hca_object.max=2 hca_object.alloc_fail=3\n",
	})
	standings, err := named(t, s, "/pod/app").Effective()
	if err != nil || len(standings) != 4 {
		t.Fatalf("got %v, %v", standings, err)
	}
	got := standings[1]
	if got.Device != "rxe0" || got.Resource != quota.HCAObject || got.Use != 4 || *got.Peak != 6 || *got.Refusals != 2 || *got.Failures != 3 {
		t.Errorf("own account is %+v", got.Account)
	}
	if b := got.Binding; b.Cgroup != "/pod" || b.Room() != 1 || b.Peak != nil || b.Refusals != nil {
		t.Errorf("binding account is %+v", b)
	}

	_, err = named(t, system(t, hostV2, rdma("sys/fs/cgroup/pod", 9, "lots")), "/pod/app").Effective()
	wantError(t, err, "no readable hca_object")
}

func change(text string) (Change, error) {
	limits, err := quota.ParseLimits(text)
	if err != nil {
		return Change{}, err
	}
	return NewChange(limits)
}

func TestApply(t *testing.T) {
	s := system(t, hostV2, rdma("sys/fs/cgroup/pod", 0, 9))
	before, _ := named(t, s, "/pod").read("rdma.max")
	written := func() string {
		now, _ := named(t, s, "/pod").read("rdma.max")
		return strings.TrimSpace(strings.TrimPrefix(now, before))
	}
	for _, test := range [][3]string{
		{"/pod", "# nothing", "no limit is given"},
		{"/pod", "rxe0 hca_object=1; rxe0 qp=1", "line 2: the kernel counts only"},
		{"/pod", "rxe0 hca_object=2147483648", "above the kernel's"},
		{"/pod", "rxe0 hca_object=1; rxe2 hca_object=1", "it has rxe0, rxe1"},
		{"/pod/app", "rxe0 hca_object=1", "write +rdma"},
		{"/", "rxe0 hca_object=1", "choose a cgroup below"},
	} {
		c, err := change(test[1])
		if err == nil {
			wantError(t, named(t, s, test[0]).Check(c), test[2])
			err = named(t, s, test[0]).Apply(c)
		}
		wantError(t, err, test[2])
	}
	c, err := change("rxe1 HCA_OBJECT=5\thca_handle=MAX\r\nrxe0 hca_object=1\nrxe0 hca_object=2")
	if err := errors.Join(err, named(t, s, "/pod").Check(c)); err != nil || written() != "" {
		t.Fatalf("got %v, and %q is written", err, written())
	}
	if err := named(t, s, "/pod").Apply(c); err != nil || written() != "rxe0 hca_object=2\nrxe1 hca_handle=max hca_object=5" {
		t.Errorf("got %v, and %q is written", err, written())
	}

	// A device goes away between the check and its write.
	var lines []string
	err = c.write(parseTable(before), func(line string) error {
		if strings.HasPrefix(line, "rxe1") {
			return syscall.ENODEV
		}
		lines = append(lines, line)
		return nil
	})
	if !errors.Is(err, syscall.ENODEV) || !slices.Equal(lines, []string{"rxe0 hca_object=2", "rxe0 hca_handle=1 hca_object=9"}) {
		t.Errorf("got %v after writing %q", err, lines)
	}
}

func TestHeadroom(t *testing.T) {
	hostV1 := files{
		"proc/self/mountinfo": "31 22 0:27 / /cpu rw - cgroup cgroup rw,cpu,cpuacct\n32 22 0:28 / /mem rw - cgroup cgroup rw,memory\n",
		"proc/self/cgroup":    "6:cpuset:/x\n5:cpu,cpuacct:/a\n4:memory:/a\n",

		"cpu/a/cpu.cfs_quota_us": "-1\n", "cpu/a/cpu.cfs_period_us": "100000\n",
		"mem/a/memory.limit_in_bytes": "9223372036854771712\n", "mem/a/memory.usage_in_bytes": "700\n",
	}
	const pod = "sys/fs/cgroup/pod/"
	tests := map[string]struct {
		files   []files
		limited bool
		cores   float64
		bytes   int64
	}{
		"no cgroups":   {nil, false, 0, 0},
		"v2 unlimited": {[]files{hostV2, {pod + "cpu.max": "max 100000\n", pod + "memory.max": "max\n"}}, false, 0, 0},
		"v2 parent is tighter": {[]files{hostV2, {
			pod + "app/cpu.max": "200000 100000\n", pod + "cpu.max": "25000 50000\n",
			pod + "app/memory.max": "900\n", pod + "app/memory.current": "100\n",
			pod + "memory.max": "1000\n", pod + "memory.current": "900\n",
			pod + "memory.stat": "file 700\nshmem 400\ninactive_file 200\nactive_file 100\n",
		}}, true, 0.5, 400},
		"v2 over its limit": {[]files{hostV2, {pod + "cpu.max": "100000 100000\n", pod + "memory.max": "10\n", pod + "memory.current": "20\n"}}, true, 1, 0},
		"v1 unlimited":      {[]files{hostV1}, false, 0, 0},
		"v1 limited": {[]files{hostV1, {
			"cpu/a/cpu.cfs_quota_us": "150000\n", "mem/a/memory.limit_in_bytes": "1000\n",
			"mem/a/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
		}}, true, 1.5, 350},
	}
	for name, test := range tests {
		s := system(t, test.files...)
		if cores, limited := s.cpuLimit(); cores != test.cores || limited != test.limited {
			t.Errorf("%s: CPU limit is %v, %v", name, cores, limited)
		}
		if bytes, limit := s.MemoryAvailable(); bytes != test.bytes || (limit > 0) != test.limited {
			t.Errorf("%s: memory available is %v, %v", name, bytes, limit)
		}
	}
}
