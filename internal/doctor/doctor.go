// Package doctor finds out which paths work on this host, and what would fix
// the others. It reads what it can, and then proves each path by using it.
package doctor

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
)

const excluded = "VERBLINE_PATHS leaves it out"

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Options say what to examine.
type Options struct {
	// Address, if set, is dialled on Network to see which path that takes.
	// Nothing is written to the connection.
	Network, Address string
	// Timeout bounds each connection.
	Timeout time.Duration

	// TestLength, if not zero, adds the self-test, and is the most for which each of
	// its tests sends data. Address must then be empty, or that of `verbline bench --listen`.
	TestLength time.Duration
	// TestStarting, if set, is called before each of those tests.
	TestStarting func(name string)
}

// A host is where the facts come from.
type host struct {
	driver  verbs.Driver
	class   string // the sysfs folder of RDMA devices
	cgroups cgroup.System
	memlock func() (limit int64, limited bool)
	environ []string
}

// Examine examines this host as node sees it. For a moment it listens on
// loopback, and over RDMA alone on one address of each active port.
func Examine(ctx context.Context, node *verbline.Node, options Options) *Report {
	return host{ibverbs.New(), "/sys/class/infiniband", cgroup.Host, rdma.MemlockLimit, os.Environ()}.examine(ctx, node, options)
}

type exam struct {
	host
	Report
	options Options
	node    *verbline.Node
	config  verbline.Config
}

func (h host) examine(ctx context.Context, node *verbline.Node, options Options) *Report {
	e := &exam{host: h, options: options, node: node, config: node.Config()}
	e.Devices, e.Checks, e.Rails = []Device{}, []Check{}, []string{}
	if options.TestLength == 0 {
		e.runChecks(ctx)
		return &e.Report
	}
	ctx, stop := context.WithTimeout(ctx, selfTestLimit)
	defer stop()
	checking, stopChecks := context.WithTimeout(ctx, checksLimit)
	defer stopChecks()
	e.runChecks(checking)
	e.selfTest(ctx)
	if !e.Test.Passed {
		e.add(check("test", Problem, "the self-test did not pass"))
	}
	e.System = describeSystem(e.environ)
	return &e.Report
}

func (e *exam) runChecks(ctx context.Context) {
	e.add(checkVariables(e.environ)...)
	e.Paths = []PathReport{
		e.examineLocal(ctx, verbline.PathSHM, "between processes on this host"),
		e.examineRDMA(ctx),
		e.examineLocal(ctx, verbline.PathTCP, "to any server, as package net"),
	}
	if e.options.Address != "" {
		e.examineDial(ctx)
	}
}

func (e *exam) add(checks ...Check) { e.Checks = append(e.Checks, checks...) }

func (e *exam) allows(path verbline.Path) bool {
	if path == verbline.PathTCP || path == verbline.PathUnix {
		return slices.Contains(e.config.Paths, verbline.PathTCP) || slices.Contains(e.config.Paths, verbline.PathUnix)
	}
	return slices.Contains(e.config.Paths, path)
}

func (e *exam) examineLocal(ctx context.Context, path verbline.Path, use string) PathReport {
	if !e.allows(path) {
		return PathReport{Path: path, Detail: excluded}
	}
	err := e.exchange(ctx, path, loopback)
	if err == nil {
		return PathReport{Path: path, Works: true, Detail: use}
	}
	if cause, ok := errors.AsType[*verbline.PathError](err); ok && cause.Reason == verbline.ReasonUnsupported {
		return PathReport{Path: path, Detail: cause.Err.Error()}
	}
	e.add(check(path.String(), Problem, "%v", causeOf(err)))
	return PathReport{Path: path, Detail: "a connection within this host failed"}
}

// exchange connects to a listener of its own on one path, and sends a byte each way.
func (e *exam) exchange(ctx context.Context, path verbline.Path, at netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, e.options.Timeout)
	defer cancel()
	only := []verbline.Path{path}
	l, err := (&verbline.ListenConfig{Node: e.node, Paths: only}).Listen(ctx, "tcp", netip.AddrPortFrom(at, 0).String())
	if err != nil {
		return err
	}
	defer l.Close()
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()

	dialed, err := (&verbline.Dialer{Node: e.node, Paths: only}).DialContext(ctx, "tcp", l.Addr().String())
	if err != nil {
		return err
	}
	defer dialed.Close()
	accepted, err := l.Accept()
	if err != nil {
		return errors.Join(ctx.Err(), err)
	}
	defer accepted.Close()
	defer context.AfterFunc(ctx, func() { _, _ = dialed.Close(), accepted.Close() })()

	for _, ends := range [][2]net.Conn{{dialed, accepted}, {accepted, dialed}} {
		b := []byte{1}
		if _, err = ends[0].Write(b); err == nil {
			_, err = io.ReadFull(ends[1], b)
		}
		if err != nil {
			return errors.Join(ctx.Err(), err)
		}
	}
	return nil
}

// causeOf drops what an error says of the doctor's own listener.
func causeOf(err error) error {
	if cause, ok := errors.AsType[*verbline.PathError](err); ok {
		return cause.Err
	}
	return err
}
