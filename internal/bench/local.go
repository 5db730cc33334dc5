package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/hostaddr"
)

// A Launcher returns the command for a new process that calls Work.
type Launcher func() *exec.Cmd

// start gives the child this process's settings, except for the software
// device's address, which only one process can have.
func (l Launcher) start() (*Child, error) {
	cmd := l()
	cmd.Env = slices.DeleteFunc(cmd.Environ(), func(v string) bool { return strings.HasPrefix(v, "VERBLINE_SOFT_ROCE=") })
	return StartChild(cmd)
}

// An Endpoint says where a process takes part in one path.
type Endpoint struct {
	Path     verbline.Path
	Host     netip.Addr // unused by Unix sockets
	Software bool       // run the software device on Host
	Protocol verbline.Protocol
}

// RandomLoopback returns an address in 127.0.0.0/8. The software device's port
// is fixed, so each process that runs one needs an address to itself.
func RandomLoopback() netip.Addr {
	var b [3]byte
	_, _ = rand.Read(b[:])
	return netip.AddrFrom4([4]byte{127, 1 + b[0]%254, b[1], 1 + b[2]%254})
}

// Open returns a Node that allows only the endpoint's path, or TCP for a Unix socket.
func (e Endpoint) Open() (*verbline.Node, error) {
	config := verbline.Config{Paths: []verbline.Path{e.Path}}
	if e.Path == verbline.PathUnix {
		config.Paths[0] = verbline.PathTCP
	}
	if e.Software {
		config.SoftRoCE = e.Host
	}
	return verbline.Open(config)
}

// Listen listens at a new address, which a Route of the same path can dial.
func (e Endpoint) Listen(ctx context.Context, node *verbline.Node) (net.Listener, error) {
	addr := netip.AddrPortFrom(e.Host, 0).String()
	switch e.Path {
	case verbline.PathTCP:
		return new(net.ListenConfig).Listen(ctx, "tcp", addr)
	case verbline.PathUnix:
		name := "verbline-bench-" + rand.Text()[:8]
		if addr = "@" + name; runtime.GOOS != "linux" {
			addr = filepath.Join(os.TempDir(), name)
		}
		return new(net.ListenConfig).Listen(ctx, "unix", addr)
	}
	config := verbline.ListenConfig{Node: node, Protocols: []verbline.Protocol{e.Protocol}}
	return config.Listen(ctx, "tcp", addr)
}

// Local measures this machine's paths between this process and a second one.
// node serves only for its settings.
func Local(ctx context.Context, node *verbline.Node, launch Launcher, o Options) ([]Row, error) {
	began := time.Now()
	child, err := launch.start()
	if err != nil {
		return nil, err
	}
	defer child.Stop()
	var nodes []*verbline.Node
	defer func() {
		for _, n := range nodes {
			_ = n.Close()
		}
	}()

	pair := func(near, far Endpoint) (subject, error) {
		n, err := near.Open()
		if err != nil {
			return subject{}, err
		}
		nodes = append(nodes, n)
		route := Route{Node: n, Path: near.Path}
		if err := child.Ask(ctx, order{Listen: &far}, &route.Addr); err != nil {
			return subject{}, err
		}
		return route.subject(ctx)
	}
	loopback := func(path verbline.Path) attempt {
		e := Endpoint{Path: path, Host: netip.AddrFrom4([4]byte{127, 0, 0, 1})}
		return attempt{path.String(), path, func() (subject, error) { return pair(e, e) }}
	}
	adapter := func() (subject, error) {
		if node.Config().SoftRoCE.IsValid() {
			return subject{}, errors.New("VERBLINE_SOFT_ROCE replaces the kernel's devices; unset it to measure them")
		}
		return onAnyInterface(func(host netip.Addr) (subject, error) {
			e := Endpoint{Path: verbline.PathRDMA, Host: host}
			return pair(e, e)
		})
	}
	attempts := slices.DeleteFunc([]attempt{
		loopback(verbline.PathSHM),
		{"rdma on an adapter", verbline.PathRDMA, adapter},
		{"rdma on the software device", verbline.PathRDMA, func() (subject, error) {
			return pair(Endpoint{Path: verbline.PathRDMA, Host: RandomLoopback(), Software: true}, Endpoint{Path: verbline.PathRDMA, Host: RandomLoopback(), Software: true})
		}},
	}, func(a attempt) bool { return !o.allows(node, a.path) })
	return o.interleave(ctx, began, append(attempts, loopback(verbline.PathTCP), loopback(verbline.PathUnix)))
}

// onAnyInterface tries this machine's own addresses until one works. The
// kernel's devices serve no loopback address.
func onAnyInterface(try func(netip.Addr) (subject, error)) (subject, error) {
	var first error
	for _, a := range hostaddr.Global() {
		s, err := try(a.Addr())
		if err == nil {
			return s, nil
		}
		if first == nil {
			first = err
		}
	}
	if first == nil {
		first = errors.New("no interface has an address other than loopback or link-local")
	}
	return subject{}, first
}
