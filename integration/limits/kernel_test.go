//go:build kernel

package limits

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
	"github.com/verbline/verbline/quota"
)

// bulk is enough traffic to make a connection ask for larger windows.
const bulk = 1 << 20

// ordinary is enough to make it borrow a block of send buffers, which is one more object.
const ordinary = 100

// One peer serves all the cases, since starting a process in a guest is slow.
func TestKernelLimits(t *testing.T) {
	p := startPeer(t)
	for _, test := range []struct {
		name string
		run  func(*testing.T, peer)
	}{
		{"counts equal the kernel's", countsEqual},
		{"every step fails once", everyStepFails},
		{"window that cannot grow", windowCannotGrow},
		{"region", regionSteps},
		{"tenant", tenantIsRefused},
		{"command", command},
	} {
		t.Run(test.name, func(t *testing.T) {
			confine(t)
			test.run(t, p)
		})
	}
}

func countsEqual(t *testing.T, p peer) {
	node := open(t, verbline.Config{})
	tenant, err := node.Quota().NewChild("tenant")
	must(t, err)
	if got := agree(t, node, "before any use"); got != (counts{}) {
		t.Errorf("an unused Node holds %+v", got)
	}

	var conns []net.Conn
	connectors := []connector{p.dialling(t, node, tenant), p.accepting(t, node, tenant)}
	var last counts
	for i := range 6 {
		conn, err := connectors[i%2]()
		must(t, err)
		echo(t, conn, ordinary)
		conns = append(conns, conn)
		got := agree(t, node, fmt.Sprint("with connection ", i))
		if got.handles != 1 || got.objects <= last.objects {
			t.Errorf("connection %d takes the counts from %+v to %+v", i, last, got)
		}
		last = got
	}
	for _, shared := range []quota.Resource{quota.HCAHandle, quota.PD, quota.CQ} {
		if usage(tenant, shared).Peak != 0 || usage(node.Quota(), shared).Use == 0 {
			t.Errorf("%v is not charged to the Node alone", shared)
		}
	}

	small := usage(tenant, quota.MR).Peak
	for _, conn := range conns[:2] {
		echo(t, conn, bulk)
		agree(t, node, "after bulk traffic")
	}
	if usage(tenant, quota.MR).Peak == small {
		t.Error("no window grew")
	}

	for i, conn := range conns {
		must(t, conn.Close())
		agree(t, node, fmt.Sprint("after closing connection ", i))
	}
	guest.Eventually(t, "the tenant to hold nothing", func() bool {
		return usage(tenant, quota.HCAObject).Use+usage(tenant, quota.PinnedBytes).Use+usage(tenant, quota.Conn).Use == 0
	})
	agree(t, node, "with all closed")
	finish(t, node)
}

func everyStepFails(t *testing.T, p peer) {
	sides := map[string]func(*testing.T, *verbline.Node, *quota.Group) connector{"dial": p.dialling, "accept": p.accepting}
	for side, newConnector := range sides {
		// The workload is a fresh Node and two connections. Without a limit it
		// shows how many steps there are.
		node := open(t, verbline.Config{})
		connect := newConnector(t, node, nil)
		for range 2 {
			conn, err := connect()
			must(t, err)
			defer conn.Close()
		}
		need := agree(t, node, "without a limit")
		finish(t, node)
		if need.handles != 1 || need.objects < 5 {
			t.Fatalf("two connections take only %+v", need)
		}
		descriptors := countDescriptors(t)

		// step runs the workload under a limit. At the refusal it lifts the
		// limit, and the same Node must end up with just what it needs.
		step := func(t *testing.T, cgroup string, r quota.Resource, limit int64) (refused bool) {
			setKernelLimit(t, cgroup, r, limit)
			defer setKernelLimit(t, cgroup, r, "max")
			node := open(t, verbline.Config{})
			connect := newConnector(t, node, nil)
			var conns []net.Conn
			for len(conns) < 2 {
				conn, err := connect()
				if err == nil {
					defer conn.Close()
					conns = append(conns, conn)
					continue
				}
				wantRefusal(t, err, quota.LimitError{Group: cgroup, Device: guest.Device, Resource: r, Use: limit, Limit: limit, Request: 1, Kernel: true})
				if refused {
					t.Fatalf("refused again with no limit: %v", err)
				}
				refused = true
				agree(t, node, "after a refusal")
				setKernelLimit(t, cgroup, r, "max")
			}
			guest.Eventually(t, fmt.Sprintf("the counts to be %+v", need), func() bool { return agree(t, node, "at the end") == need })
			for _, conn := range conns {
				echo(t, conn, ordinary)
			}
			finish(t, node)
			return refused
		}
		for name, cgroup := range map[string]string{"own": leaf, "parent": parent} {
			// The short suite covers each side and each cgroup once.
			if !guest.Long() && (side == "dial") != (cgroup == leaf) {
				continue
			}
			t.Run(side+" under "+name+" limit", func(t *testing.T) {
				if !step(t, cgroup, quota.HCAHandle, 0) {
					t.Error("hca_handle=0 refuses nothing")
				}
				setKernelLimit(t, cgroup, quota.HCAHandle, 1)
				defer setKernelLimit(t, cgroup, quota.HCAHandle, "max")
				for limit := range need.objects + 1 {
					if refused := step(t, cgroup, quota.HCAObject, limit); refused != (limit < need.objects) {
						t.Errorf("hca_object=%d, of %d needed: refused is %v", limit, need.objects, refused)
					}
				}
				if now := countDescriptors(t); now > descriptors {
					t.Errorf("descriptors rose from %d to %d", descriptors, now)
				}
			})
		}
	}
}

func countDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func windowCannotGrow(t *testing.T, p peer) {
	node := open(t, verbline.Config{})
	conn, err := p.dialling(t, node, nil)()
	must(t, err)
	defer conn.Close()
	echo(t, conn, ordinary)
	held, registered := agree(t, node, "when connected"), usage(node.Quota(), quota.MR).Peak
	setKernelLimit(t, parent, quota.HCAObject, held.objects)
	echo(t, conn, bulk/2)
	// Our charge comes before the kernel's refusal, so the peak shows the attempt.
	if usage(node.Quota(), quota.MR).Peak == registered {
		t.Error("no window tried to grow")
	}
	if got := agree(t, node, "after bulk traffic"); got != held {
		t.Errorf("the counts went from %+v to %+v", held, got)
	}
	finish(t, node)
}

// regionSteps has both ends on one Node, so that it sees the owner's
// registration and the holder's.
func regionSteps(t *testing.T, _ peer) {
	ctx, node := t.Context(), open(t, verbline.Config{})
	l := listen(t, verbline.ListenConfig{Node: node})
	dialed, err := (&verbline.Dialer{Node: node}).Dial("tcp", l.Addr().String())
	must(t, err)
	accepted, err := l.Accept()
	must(t, err)
	var owner *verbline.Channel
	greeted := make(chan error, 1)
	go func() {
		var err error
		owner, err = node.NewChannel(ctx, accepted, verbline.ChannelConfig{})
		greeted <- err
	}()
	holder, err := node.NewChannel(ctx, dialed, verbline.ChannelConfig{})
	must(t, errors.Join(err, <-greeted))
	defer owner.Close()
	defer holder.Close()
	region, err := node.NewRegion(4096, verbline.ReadOnly)
	must(t, err)
	defer region.Close()
	copy(region.Bytes(), "kept")
	handle, err := region.Handle(verbline.ReadOnly)
	must(t, err)

	// refusedOnce returns the error of a step that has no room, after which
	// room for one object must be enough.
	refusedOnce := func(step func() error) (held int64, refusal error) {
		held = agree(t, node, "before a step").objects
		setKernelLimit(t, parent, quota.HCAObject, held)
		refusal = step()
		setKernelLimit(t, parent, quota.HCAObject, held+1)
		must(t, step())
		if got := agree(t, node, "after a step").objects; got != held+1 {
			t.Errorf("the step takes the count from %d to %d", held, got)
		}
		return held, refusal
	}
	var remote *verbline.Remote
	_, err = refusedOnce(func() (err error) {
		remote, err = holder.Attach(ctx, handle)
		return err
	})
	// That limit is the owner's, so the holder is only told of it.
	if err == nil || !strings.Contains(err.Error(), "kernel cgroup "+parent) {
		t.Errorf("attaching with no room: %v", err)
	}
	value := make([]byte, 4)
	held, err := refusedOnce(func() error { return remote.Read(ctx, value, 0) })
	wantRefusal(t, err, quota.LimitError{Group: parent, Device: guest.Device, Resource: quota.HCAObject, Use: held, Limit: held, Request: 1, Kernel: true})
	if string(value) != "kept" {
		t.Errorf("read %q", value)
	}
	must(t, region.Close()) // its memory would outlive the Node
	finish(t, node)
}

func tenantIsRefused(t *testing.T, p peer) {
	node := open(t, verbline.Config{})
	tenant, err := node.Quota().NewChild("tenant")
	must(t, err)
	must(t, tenant.SetLimits(guest.Device+" qp=1")) // before the device is open
	first, err := p.dialling(t, node, tenant)()
	must(t, err)
	want := quota.LimitError{Group: "/tenant", Device: guest.Device, Resource: quota.QP, Use: 1, Limit: 1, Request: 1}
	for _, connect := range []connector{p.dialling(t, node, tenant), p.accepting(t, node, tenant)} {
		_, err = connect()
		wantRefusal(t, err, want)
	}

	events := node.Events()
	lenient := verbline.Dialer{Node: node, Quota: tenant, Paths: []verbline.Path{verbline.PathRDMA, verbline.PathTCP}}
	plain, err := lenient.Dial("tcp", p.addr)
	must(t, err)
	defer plain.Close()
	event := await(t, events, verbline.EventFallback)
	wantRefusal(t, event.Err, want)
	if verbline.PathOf(plain) != verbline.PathTCP || event.Reason != verbline.ReasonQuota {
		t.Errorf("the path is %v, after %v", verbline.PathOf(plain), event)
	}

	other, err := p.dialling(t, node, nil)()
	must(t, err)
	echo(t, first, ordinary)
	must(t, tenant.SetLimits(guest.Device+" pinned_bytes=0")) // revokes nothing, and stops growth
	echo(t, first, bulk/2)
	echo(t, other, ordinary)
	if usage(tenant, quota.PinnedBytes).Refusals == 0 {
		t.Error("no window tried to grow")
	}
	agree(t, node, "at the end")
	must(t, errors.Join(first.Close(), other.Close()))
	finish(t, node)
}

func command(t *testing.T, p peer) {
	limits := func(args ...string) *guest.Process {
		return guest.Local(t).Start(t, guest.Exec(guest.Binary(t), append([]string{"limits"}, args...)...))
	}
	wantMax := func(want string) {
		t.Helper()
		if got, err := os.ReadFile(mount + parent + "/rdma.max"); err != nil || strings.TrimSpace(string(got)) != guest.Device+" "+want {
			t.Fatalf("rdma.max is %q, %v; want %s", got, err, want)
		}
	}
	set := limits("--cgroup", mount+parent, "--file", "-")
	set.Send(t, "\ufeff# as typed\r\n"+guest.Device+"\tHCA_OBJECT=40  hca_handle=MAX\r")
	set.Finish(t)
	wantMax("hca_handle=max hca_object=40")
	if bad := limits("--cgroup", parent, guest.Device, "hca_object=7", "zz0", "hca_object=1"); bad.Wait(t) != 1 {
		t.Errorf("an absent device is not refused: %s", bad.Output())
	}
	wantMax("hca_handle=max hca_object=40")

	node := open(t, verbline.Config{})
	conn, err := p.dialling(t, node, nil)()
	must(t, err)
	defer conn.Close()
	held := agree(t, node, "when connected")
	var report struct {
		Cgroup string
		Limits []struct {
			Use, Free int64
			BoundBy   string `json:"bound_by"`
		}
	}
	output := limits("--pid", fmt.Sprint(os.Getpid()), "--json").Finish(t)
	must(t, json.Unmarshal([]byte(output), &report))
	if len(report.Limits) != 2 || report.Cgroup != leaf || report.Limits[0].Use != 1 ||
		report.Limits[1].Use != held.objects || report.Limits[1].Free != 40-held.objects || report.Limits[1].BoundBy != parent {
		t.Errorf("with %+v held: %s", held, output)
	}

	// As in a container, whose root is a cgroup with limits, mounted anew.
	inside := guest.Exec(guest.Binary(t), "limits", "--json").
		After("umount "+mount+"; mount -t cgroup2 none "+mount).Under("unshare", "--cgroup", "--mount").
		After("echo $$ >" + mount + leaf + "/cgroup.procs")
	setKernelLimit(t, leaf, quota.HCAObject, 50)
	output = guest.Local(t).Start(t, inside).Finish(t)
	must(t, json.Unmarshal([]byte(output), &report))
	if len(report.Limits) != 2 || report.Cgroup != "/" || report.Limits[1].Free != 50-held.objects {
		t.Errorf("in a cgroup namespace, with %+v held: %s", held, output)
	}
	finish(t, node)
}
