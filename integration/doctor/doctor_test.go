//go:build kernel

// Package doctor_test tries verbline doctor, verbline watch and the metrics on a
// kernel device, with real faults.
package doctor_test

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/doctor"
	"github.com/verbline/verbline/internal/testkit/guest"
)

func command(t *testing.T, args ...string) guest.Command {
	return guest.Exec(guest.Binary(t), append([]string{"doctor", "--json", "--timeout=1m"}, args...)...)
}

// examine runs the doctor, and checks its status and whether it found RDMA to work.
func examine(t *testing.T, c guest.Command, status int, works bool) (report doctor.Report) {
	t.Helper()
	p := guest.Local(t).Start(t, c)
	got, output := p.Wait(t), p.Output()
	// libibverbs may warn on standard error first.
	if err := json.Unmarshal([]byte(output[max(strings.Index(output, "{\n"), 0):]), &report); err != nil {
		t.Fatal(err)
	}
	if got != status || report.Paths[1].Works != works || !report.Paths[0].Works {
		t.Fatalf("status %d, want %d with shm true and rdma %v", got, status, works)
	}
	return report
}

func expectCheck(t *testing.T, report doctor.Report, name string, level doctor.Level, texts ...string) {
	t.Helper()
	i := slices.IndexFunc(report.Checks, func(c doctor.Check) bool { return c.Name == name && c.Level == level })
	if i < 0 {
		t.Fatalf("no %s of %s", level, name)
	}
	t.Log(report.Checks[i].Detail)
	for _, text := range texts {
		if !strings.Contains(report.Checks[i].Detail, text) {
			t.Errorf("the %s check lacks %q", name, text)
		}
	}
}

// hiding runs a script of mounts that only the command sees.
func hiding(c guest.Command, script string) guest.Command {
	return c.After(script).Under("unshare", "--mount")
}

func TestKernelDoctorNamesWhatIsMissing(t *testing.T) {
	guest.Require(t)
	for _, c := range []struct {
		name, check string
		command     guest.Command
		texts       []string
	}{
		{"library", "library", hiding(command(t), "mount --bind /dev/null /usr/lib/*/libibverbs.so.1"), []string{"libibverbs1"}},
		{"provider", "provider", hiding(command(t), "mount -t tmpfs none /etc/libibverbs.d"), []string{"ibverbs-providers"}},
		{"node", "device", hiding(command(t), "mount -t tmpfs none /dev/infiniband"), []string{"/dev/infiniband/uverbs", "--device"}},
		{"permission", "permission", hiding(command(t).Unprivileged(8<<20), "mount -t tmpfs -o mode=755 none /mnt; "+
			"cp -a /dev/infiniband/* /mnt; chmod 600 /mnt/uverbs*; mount --bind /mnt /dev/infiniband"), []string{"65534", "udev"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			expectCheck(t, examine(t, c.command, 1, false), c.check, doctor.Problem, c.texts...)
		})
	}
}

func TestKernelDoctorNamesLimits(t *testing.T) {
	guest.Require(t)
	t.Run("memlock", func(t *testing.T) {
		report := examine(t, command(t).Unprivileged(8<<10), 1, false)
		expectCheck(t, report, "memlock", doctor.Problem, "8 KiB", "ulimit -l")
		expectCheck(t, report, "rdma", doctor.Problem, "memlock")
	})
	t.Run("cgroup", func(t *testing.T) {
		const dir = "/sys/fs/cgroup/doctor"
		guest.Local(t).Change(t, "mkdir "+dir+"; echo rxe0 hca_object=2 >"+dir+"/rdma.max",
			"echo rxe0 hca_object=max >"+dir+"/rdma.max; rmdir "+dir) // removing a limited cgroup corrupts the kernel's memory
		report := examine(t, command(t).After("echo $$ >"+dir+"/cgroup.procs"), 1, false)
		expectCheck(t, report, "cgroup", doctor.Problem, "/doctor", "hca_object=2", "verbline limits")
	})
}

func TestKernelDoctorDials(t *testing.T) {
	server := guest.Role(t, "server", func() {
		l, err := verbline.Listen("tcp", ":0")
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		fmt.Println("listening", l.Addr().String()[strings.LastIndex(l.Addr().String(), ":"):])
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				_, _ = io.Copy(io.Discard, conn)
				_ = conn.Close()
			}
		}()
		guest.Line()
	})
	peer := guest.Peer(t)
	p := peer.Start(t, server)
	port := p.Await(t, "listening")

	t.Run("healthy", func(t *testing.T) {
		// With TCP allowed, a guest that is short of CPU could run out of patience.
		report := examine(t, command(t, peer.Addr.String()+port).Env("VERBLINE_PATHS=shm,rdma").Unprivileged(8<<20), 0, true)
		if d := report.Dial; d.Path != verbline.PathRDMA || d.Device != guest.Device {
			t.Errorf("dial: %+v", d)
		}
		if p := report.Devices[0].Ports[0]; p.Interface != guest.Interface || !slices.Contains(p.Addresses, guest.Local(t).Addr) {
			t.Errorf("port: %+v", p)
		}
		expectCheck(t, report, "memlock", doctor.OK, "8 MiB")
		expectCheck(t, report, "mtu", doctor.OK, "1024")
	})
	t.Run("route", func(t *testing.T) {
		d := examine(t, command(t, peer.PlainAddr.String()+port), 0, true).Dial
		if why := d.Passed[1]; d.Path != verbline.PathTCP || why.Reason != verbline.ReasonNoRoute || !strings.Contains(why.Detail, "eth1") {
			t.Errorf("dial: %+v", d)
		}
	})
	t.Run("mtu", func(t *testing.T) {
		guest.Local(t).Change(t, "ip link set eth0 mtu 9000", "ip link set eth0 mtu 1500")
		expectCheck(t, examine(t, command(t, peer.Addr.String()+port), 0, true), "mtu", doctor.Warning, "9000 here and 1500 at the peer")
	})
	p.Finish(t)
}

func TestKernelWatchAndDoctorSeeACablePull(t *testing.T) {
	guest.Require(t)
	watch := guest.Local(t).Start(t, guest.Exec(guest.Binary(t), "watch"))
	watch.Await(t, "Watching")
	plug := guest.PullCable(t)
	if rest := watch.Await(t, "port_down"); !strings.HasPrefix(rest, guest.Device+" port 1") {
		t.Errorf("port_down %s", rest)
	}
	expectCheck(t, examine(t, command(t), 1, false), "port", doctor.Problem, "rxe0 port 1 (eth0) is down", "cable")
	plug()
	watch.Await(t, "port_up")
	watch.Signal(t, syscall.SIGINT)
	if status := watch.Wait(t); status != 128+int(syscall.SIGINT) {
		t.Errorf("status %d", status)
	}
}
