package ibverbs

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/verbline/verbline/internal/verbs"
)

// A host is the folder that holds sys and dev: "/", except in tests.
type host string

func (h host) class(elements ...string) string {
	return filepath.Join(string(h), "sys/class", filepath.Join(elements...))
}

func (h host) node(name string) string { return filepath.Join(string(h), "dev/infiniband", name) }

// attribute returns the text of a sysfs file, or "" if it cannot be read.
func attribute(elements ...string) string {
	text, _ := os.ReadFile(filepath.Join(elements...))
	return strings.TrimSpace(string(text))
}

// entries returns the names in a folder, or none if it cannot be read.
func entries(elements ...string) (names []string) {
	list, _ := os.ReadDir(filepath.Join(elements...))
	for _, entry := range list {
		names = append(names, entry.Name())
	}
	return names
}

// describe reads what sysfs says of a device. Transport stays zero for a kind
// that has no reliable connections, such as EFA or usNIC.
func (h host) describe(name string) verbs.DeviceInfo {
	dir := h.class("infiniband", name)
	info := verbs.DeviceInfo{Name: name}
	info.GUID, _ = strconv.ParseUint(strings.ReplaceAll(attribute(dir, "node_guid"), ":", ""), 16, 64)
	if driver, err := os.Readlink(filepath.Join(dir, "device/driver")); err == nil {
		info.Driver = filepath.Base(driver)
	}
	kind, _, _ := strings.Cut(attribute(dir, "node_type"), ":")
	for _, entry := range entries(dir, "ports") {
		number, err := strconv.ParseUint(entry, 10, 8)
		if err != nil {
			continue
		}
		var transport verbs.Transport
		switch ethernet := attribute(dir, "ports", entry, "link_layer") == "Ethernet"; {
		case kind == "4":
			transport = verbs.IWARP
		case kind == "1" && ethernet:
			transport = verbs.RoCE
		case kind == "1":
			transport = verbs.InfiniBand
		}
		if len(info.Ports) == 0 {
			info.Transport = transport
		}
		port := verbs.Port{
			Number:    uint8(number),
			Active:    strings.HasPrefix(attribute(dir, "ports", entry, "state"), "4:"),
			Interface: h.netdev(name, uint8(number)),
		}
		port.MTU = h.pathMTU(transport, port.Interface)
		info.Ports = append(info.Ports, port)
	}
	slices.SortFunc(info.Ports, func(a, b verbs.Port) int { return int(a.Number) - int(b.Number) })
	return info
}

// netdev returns the network interface of a port, or "".
func (h host) netdev(device string, port uint8) string {
	dir := h.class("infiniband", device)
	number := strconv.Itoa(int(port))
	if attribute(dir, "ports", number, "link_layer") == "Ethernet" {
		// In a container the first entries of the GID table belong to the host and cannot be read.
		ndevs := filepath.Join(dir, "ports", number, "gid_attrs/ndevs")
		// Listing it instead would cost a thousand entries each time.
		for index := 0; ; index++ {
			path := filepath.Join(ndevs, strconv.Itoa(index))
			if _, err := os.Stat(path); err != nil {
				break
			}
			if name := attribute(path); name != "" {
				return name
			}
		}
	}
	for _, name := range entries(dir, "device/net") {
		if attribute(dir, "device/net", name, "dev_port") == strconv.Itoa(int(port)-1) {
			return name
		}
	}
	return attribute(dir, "parent")
}

// pathMTU derives a port's MTU from its interface's, as the kernel does. On
// InfiniBand only an open device knows it, and the result is 0.
func (h host) pathMTU(transport verbs.Transport, netdev string) int {
	room, err := strconv.Atoi(attribute(h.class("net", netdev, "mtu")))
	if err != nil || transport == verbs.InfiniBand {
		return 0
	}
	if transport == verbs.IWARP {
		room += verbs.RoCEHeaders // the kernel sets nothing aside for iWARP
	}
	return verbs.RoCEMTU(room)
}

// counters sums, over the ports, the driver's own counters and the standard
// ones that count faults.
func (h host) counters(device string) map[string]uint64 {
	sums := make(map[string]uint64)
	add := func(dir, name string) {
		if n, err := strconv.ParseUint(attribute(dir, name), 10, 64); err == nil {
			sums[name] += n
		}
	}
	ports := h.class("infiniband", device, "ports")
	for _, port := range entries(ports) {
		own, standard := filepath.Join(ports, port, "hw_counters"), filepath.Join(ports, port, "counters")
		for _, name := range entries(own) {
			if name != "lifespan" { // a setting
				add(own, name)
			}
		}
		for _, name := range entries(standard) {
			if strings.Contains(name, "error") || strings.Contains(name, "discard") || name == "link_downed" {
				add(standard, name)
			}
		}
	}
	return sums
}
