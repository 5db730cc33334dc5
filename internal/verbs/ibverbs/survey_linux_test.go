//go:build cgo

package ibverbs

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
)

// fakeHost has a RoCE, an InfiniBand, an iWARP and an EFA adapter, less the paths that match without.
func fakeHost(t *testing.T, without ...string) host {
	root := t.TempDir()
	files := map[string]string{"sys/class/net/eth2/mtu": "4191", "sys/class/net/ib1/mtu": "65520", "sys/class/net/eth3/mtu": "4096"}
	for i, device := range []struct {
		name  string
		files map[string]string
	}{
		{"roce0", map[string]string{
			"node_type": "1: CA", "ports/1/link_layer": "Ethernet", "ports/1/state": "4: ACTIVE",
			"ports/1/gid_attrs/ndevs/0": "", "ports/1/gid_attrs/ndevs/1": "eth2",
		}},
		{"ib0", map[string]string{
			"node_type": "1: CA", "ports/1/link_layer": "InfiniBand", "ports/1/state": "2: INIT",
			"ports/2/link_layer": "InfiniBand", "ports/2/state": "4: ACTIVE", "device/net/ib1/dev_port": "1",
			"ports/1/counters/symbol_error": "2", "ports/2/counters/symbol_error": "3", "ports/1/counters/port_rcv_data": "9",
			"ports/1/hw_counters/out_of_sequence": "4", "ports/1/hw_counters/lifespan": "10",
		}},
		{"iw0", map[string]string{"node_type": "4: RNIC", "ports/1/link_layer": "Ethernet", "ports/1/state": "1: DOWN", "parent": "eth3"}},
		{"efa0", map[string]string{"node_type": "7: unspecified", "ports/1/state": "4: ACTIVE"}},
	} {
		device.files["node_guid"] = fmt.Sprintf("0002:c903:0000:000%d", i)
		for name, text := range device.files {
			files["sys/class/infiniband/"+device.name+"/"+name] = text
		}
		files[fmt.Sprintf("sys/class/infiniband_verbs/uverbs%d/ibdev", i)] = device.name
		files[fmt.Sprintf("dev/infiniband/uverbs%d", i)] = ""
	}
	for _, prefix := range without {
		maps.DeleteFunc(files, func(name, _ string) bool { return strings.HasPrefix(name, prefix) })
	}
	for name, text := range files {
		path := filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text+"\n"), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return host(root)
}

const fakeGUID = 0x0002c90300000000

func listing(identities ...identity) lister {
	return func() ([]identity, error) { return identities, nil }
}

var everyDevice = listing(identity{name: "roce0"}, identity{name: "ib0"}, identity{name: "iw0"}, identity{name: "efa0"})

func TestDevicesAreReadFromSysfs(t *testing.T) {
	h := fakeHost(t)
	device := h.class("infiniband", "roce0", "device")
	if err := errors.Join(os.MkdirAll(device, 0o755), os.Symlink("../../bus/pci/drivers/mlx5_core", device+"/driver")); err != nil {
		t.Fatal(err)
	}
	got, err := h.usable(everyDevice)
	want := []verbs.DeviceInfo{
		{Name: "ib0", GUID: fakeGUID + 1, Transport: verbs.InfiniBand, Ports: []verbs.Port{{Number: 1}, {Number: 2, Active: true, Interface: "ib1"}}},
		{Name: "iw0", GUID: fakeGUID + 2, Transport: verbs.IWARP, Ports: []verbs.Port{{Number: 1, MTU: 4096, Interface: "eth3"}}},
		{Name: "roce0", GUID: fakeGUID, Transport: verbs.RoCE, Ports: []verbs.Port{{Number: 1, Active: true, MTU: 2048, Interface: "eth2"}}},
	}
	for i := range want {
		want[i].HostHasIWARP = true
	}
	want[2].Driver = "mlx5_core"
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v, %v\nwant %+v", got, err, want)
	}
	if got, want := h.counters("ib0"), map[string]uint64{"symbol_error": 5, "out_of_sequence": 4}; !maps.Equal(got, want) {
		t.Errorf("counters are %v, want %v", got, want)
	}
}

func TestEachObstacleHasItsRemedy(t *testing.T) {
	const efa = "sys/class/infiniband/efa0"
	for _, test := range []struct {
		name    string
		without []string
		list    lister
		want    error
		remedy  string
	}{
		{"device", []string{"sys"}, nil, verbs.ErrNoDevice, "rdma link add"}, // without a call of list
		{"library", nil, func() ([]identity, error) { return nil, verbs.ErrNoLibrary }, verbs.ErrNoLibrary, ""},
		{"provider", []string{efa}, listing(), verbs.ErrNoProvider, "install ibverbs-providers"},
		{"module", []string{efa, "sys/class/infiniband_verbs"}, listing(), verbs.ErrNoDevice, "not offered to programs"},
		{"node", []string{efa, "dev"}, listing(), verbs.ErrNoDevice, "uverbs1 is missing"},
		{"kind", []string{"sys/class/infiniband/i", "sys/class/infiniband/r"}, everyDevice, verbs.ErrNoDevice, "no reliable connections"},
	} {
		t.Run(test.name, func(t *testing.T) {
			h := fakeHost(t, test.without...)
			_, listErr := h.usable(test.list)
			_, cmErr := openCM(h, test.list)
			for _, err := range []error{listErr, cmErr} {
				if !errors.Is(err, test.want) || !strings.Contains(err.Error(), test.remedy) {
					t.Errorf("got %v, want %v with %q", err, test.want, test.remedy)
				}
			}
		})
	}
	if _, err := openCM(fakeHost(t), everyDevice); !errors.Is(err, verbs.ErrNoDevice) || !strings.Contains(err.Error(), "modprobe rdma_ucm") {
		t.Errorf("without the connection manager: %v", err)
	}
	if _, err := fakeHost(t).find(listing(identity{name: "ib0"}), "iw0"); !errors.Is(err, verbs.ErrNoProvider) {
		t.Errorf("one device of several without a provider: %v", err)
	}
	if err := nodeError("uverbs0", "ib_uverbs", syscall.EPERM); !errors.Is(err, verbs.ErrNoPermission) {
		t.Errorf("a device cgroup's refusal: %v", err)
	}
}

func TestDeviceName(t *testing.T) {
	modern := listing(identity{"ib0", 7, 3}, identity{"iw0", 7, 4})
	old := listing(identity{"ib0", 7, -1}, identity{"iw0", 8, -1})
	for _, test := range []struct {
		list  lister
		guid  uint64
		index int32
		want  string
		err   error
	}{
		{modern, 7, 4, "iw0", nil},
		{modern, 7, -1, "ib0", nil},
		{old, 8, 4, "iw0", nil},
		{modern, 7, 5, "", verbs.ErrNoDevice},
		{modern, fakeGUID, 5, "", verbs.ErrNoProvider},
	} {
		c := &cm{host: fakeHost(t), list: test.list, names: make(map[identity]knownDevice)}
		if got, err := c.device(test.guid, test.index); got.name != test.want || !errors.Is(err, test.err) {
			t.Errorf("GUID %x, index %d: got %q, %v; want %q, %v", test.guid, test.index, got.name, err, test.want, test.err)
		}
	}
}

func TestSockaddr(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1:9000":          "192.0.2.1:9000",
		"[::ffff:192.0.2.1]:9000": "192.0.2.1:9000",
		"[2001:db8::1]:1":         "[2001:db8::1]:1",
		"[fe80::1%lo]:2":          "[fe80::1%lo]:2",
		"[fe80::1%99999]:2":       "[fe80::1%99999]:2",
	} {
		var s sockaddr
		if _, err := s.set(netip.MustParseAddrPort(text)); err != nil || s.get().String() != want {
			t.Errorf("%s became %v, %v", text, s.get(), err)
		}
	}
	if _, err := new(sockaddr).set(netip.MustParseAddrPort("[fe80::1%absent0]:2")); err == nil {
		t.Error("an unknown zone was accepted")
	}
}
