package ibverbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

// An identity is how libibverbs and the connection manager know a device.
type identity struct {
	name  string
	guid  uint64
	index int32 // the kernel's; -1 if it or the library is too old to say
}

// A lister loads libibverbs and returns the devices that it has a provider for.
type lister func() ([]identity, error)

// A candidate is a device in sysfs, with the reason why it cannot be used, if any.
type candidate struct {
	info verbs.DeviceInfo
	err  error
}

// survey examines every device. It does not load the library if there is none.
func (h host) survey(list lister) ([]candidate, error) {
	names := entries(h.class("infiniband"))
	if len(names) == 0 {
		return nil, fmt.Errorf("%w: %s lists none; load the adapter's kernel driver, "+
			"or add a software device with `rdma link add rxe0 type rxe netdev eth0`", verbs.ErrNoDevice, h.class("infiniband"))
	}
	known, listErr := list()
	if errors.Is(listErr, verbs.ErrNoLibrary) {
		return nil, listErr
	}
	nodes := make(map[string]string)
	for _, node := range entries(h.class("infiniband_verbs")) {
		nodes[attribute(h.class("infiniband_verbs", node, "ibdev"))] = node
	}
	candidates := make([]candidate, len(names))
	for i, name := range names {
		info := h.describe(name)
		candidates[i] = candidate{info, h.whyUnusable(info, nodes[name], known, listErr)}
	}
	hasIWARP := slices.ContainsFunc(candidates, func(c candidate) bool { return c.info.Transport == verbs.IWARP })
	for i := range candidates {
		candidates[i].info.HostHasIWARP = hasIWARP
	}
	return candidates, nil
}

// whyUnusable returns the first reason why a device cannot be used. The library
// leaves a device out for most of these without saying which.
func (h host) whyUnusable(info verbs.DeviceInfo, node string, known []identity, listErr error) error {
	if info.Transport == 0 {
		return fmt.Errorf("%w: %s has no reliable connections; an InfiniBand, RoCE or iWARP adapter is needed", verbs.ErrNoDevice, info.Name)
	}
	if node == "" {
		return fmt.Errorf("%w: %s is not offered to programs; run `modprobe ib_uverbs`", verbs.ErrNoDevice, info.Name)
	}
	if err := unix.Faccessat(unix.AT_FDCWD, h.node(node), unix.R_OK|unix.W_OK, unix.AT_EACCESS); err != nil {
		return nodeError(h.node(node), "ib_uverbs", err)
	}
	if listErr != nil || slices.ContainsFunc(known, func(id identity) bool { return id.name == info.Name }) {
		return listErr
	}
	device := info.Name
	if info.Driver != "" {
		device += " (" + info.Driver + ")"
	}
	return fmt.Errorf("%w: libibverbs has no driver for %s; install ibverbs-providers (Debian, Ubuntu) "+
		"or the vendor's package, and restart this program", verbs.ErrNoProvider, device)
}

// nodeError explains why a device node cannot be opened.
func nodeError(path, module string, err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w node: %s is missing; run `modprobe %s`, or give the container the node with --device %s",
			verbs.ErrNoDevice, path, module, filepath.Dir(path))
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w: user %d cannot open %s (%w); allow it with `chmod 666` or a udev rule, or give the container the node with --device %s",
			verbs.ErrNoPermission, os.Geteuid(), path, err, filepath.Dir(path))
	}
	return &fs.PathError{Op: "open", Path: path, Err: err}
}

// usable returns the devices that can be opened or, with none, why the first cannot.
func (h host) usable(list lister) (devices []verbs.DeviceInfo, err error) {
	candidates, err := h.survey(list)
	for _, c := range candidates {
		if c.err == nil {
			devices = append(devices, c.info)
		}
		err = cmp.Or(err, c.err)
	}
	if len(devices) == 0 {
		return nil, err
	}
	return devices, nil
}

// find returns one device, or why it cannot be used.
func (h host) find(list lister, name string) (verbs.DeviceInfo, error) {
	candidates, err := h.survey(list)
	for _, c := range candidates {
		if c.info.Name == name {
			return c.info, c.err
		}
	}
	return verbs.DeviceInfo{}, cmp.Or(err, fmt.Errorf("%w named %q: %w", verbs.ErrNoDevice, name, unix.ENODEV))
}
