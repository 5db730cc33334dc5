package doctor

import (
	"errors"
	"slices"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/units"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const (
	// enough is how many connections a limit must allow to pass without a warning.
	enough = 100
	// A device costs a PD, a CQ and an MR, and an idle connection a QP and an MR.
	deviceObjects, connObjects = 3, 2
)

// levelFor judges a limit by the connections that fit under it.
func levelFor(conns int64) Level {
	switch {
	case conns < 1:
		return Problem
	case conns < enough:
		return Warning
	}
	return OK
}

// checkMemlock counts connections on the device where they cost most, since an
// adapter's queues are pinned too.
func checkMemlock(limit int64, limited bool, devices []verbs.DeviceInfo, cqSize int) Check {
	if !limited {
		return check("memlock", OK, "this process may pin any amount of memory")
	}
	conns, on := native.ConnectionsWithin(verbs.DeviceInfo{}, limit, cqSize), ""
	for _, info := range devices {
		if n := native.ConnectionsWithin(info, limit, cqSize); n <= conns {
			conns, on = n, " on "+info.Name
		}
	}
	c := check("memlock", levelFor(conns), "the limit of %s has room for about %d idle connections%s, and busy ones need more",
		units.Bytes(limit), conns, on)
	if c.Level != OK {
		c.Detail += "; raise it with ulimit -l, LimitMEMLOCK=infinity (systemd) or --ulimit memlock=-1 (Docker)"
	}
	return c
}

func checkCgroup(system cgroup.System, devices []Device) (checks []Check) {
	var standings []cgroup.Standing
	group, err := system.OfProcess("rdma", 0)
	if err == nil {
		standings, err = group.Effective()
	}
	switch {
	case errors.Is(err, cgroup.ErrNoController):
		return []Check{check("cgroup", OK, "no rdma controller is mounted here")}
	case err != nil:
		return []Check{check("cgroup", Note, "its limits cannot be read: %v", err)}
	}
	for _, s := range standings {
		a := s.Binding
		if a.Limit == quota.Max || !slices.ContainsFunc(devices, func(d Device) bool { return d.Name == a.Device }) {
			continue
		}
		c := check("cgroup", OK, "%s limits %s to %s=%d, with %d in use", a.Cgroup, a.Device, a.Resource, a.Limit, a.Use)
		if a.Resource == quota.HCAObject {
			conns := max(a.Room()-deviceObjects, 0) / connObjects
			c = check(c.Name, levelFor(conns), "%s, which leaves room for %d idle connections", c.Detail, conns)
		} else if a.Room() == 0 {
			c = check(c.Name, Problem, "%s, so the device cannot be opened", c.Detail)
		}
		if c.Level != OK {
			c = check(c.Name, c.Level, "%s; raise it with `verbline limits --cgroup %s %s %s=max`", c.Detail, a.Cgroup, a.Device, a.Resource)
		}
		checks = append(checks, c)
	}
	if len(checks) == 0 {
		return []Check{check("cgroup", OK, "%s has no RDMA limit", group.Path)}
	}
	return checks
}
