package quota

import (
	"fmt"
	"slices"
)

// A ledger is one group's accounts with one device. The zero value has no limits.
type ledger struct {
	limited  resourceSet // the accounts whose limit is in force
	accounts [numResources]struct{ use, peak, limit, refusals int64 }
}

func (l *ledger) limit(r Resource) int64 {
	if !l.limited.has(r) {
		return Max
	}
	return l.accounts[r].limit
}

func (l *ledger) setLimit(r Resource, n int64) {
	l.accounts[r].limit = n
	l.limited &^= 1 << r
	if n != Max {
		l.limited |= 1 << r
	}
}

// ledger returns g's accounts with device. The caller holds tree.mu.
func (g *Group) ledger(device string) *ledger {
	l := g.ledgers[device]
	if l == nil {
		l = new(ledger)
		g.ledgers[device] = l
	}
	return l
}

// A Charge is the receipt for an amount of one resource.
type Charge struct {
	payer    *Group
	device   string
	resource Resource
	n        int64
	released bool // guarded by tree.mu
}

// Charge counts n units of a resource against g and all its ancestors. If that would
// pass a limit, it counts nothing, and returns a *[LimitError] that names the nearest
// group whose limit is in the way. The resource must have been enabled on the device
// with [Group.Register].
func (g *Group) Charge(device string, r Resource, n int64) (*Charge, error) {
	if n < 0 {
		return nil, fmt.Errorf("quota: cannot charge a negative amount (%d) of %v", n, r)
	}
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	if err := g.admit(device, r, n); err != nil {
		return nil, err
	}
	for at := g; at != nil; at = at.parent {
		at.charges++
		at.add(device, r, n)
	}
	return &Charge{payer: g, device: device, resource: r, n: n}, nil
}

// admit says why g cannot take a charge, and counts the refusal.
func (g *Group) admit(device string, r Resource, n int64) error {
	enabled, known := g.tree.devices[device]
	switch {
	case g.removed:
		return g.removedError()
	case !known:
		return fmt.Errorf("quota: device %.70q is not registered", device)
	case !enabled.has(r):
		return fmt.Errorf("quota: device %s does not count %v: it counts %v", device, r, enabled)
	}
	for at := g; at != nil; at = at.parent {
		l := at.ledger(device)
		if stray := l.limited &^ enabled; stray != 0 {
			return fmt.Errorf("quota: group %s has a limit that cannot be enforced: %w", at.path, notEnabled(device, stray, enabled))
		}
		// The specific type first: it tells the user more than hca_object does.
		for _, counted := range [...]Resource{r, HCAObject} {
			use, limit := l.accounts[counted].use, l.limit(counted)
			if n == 0 || !r.counts().has(counted) || n <= limit-use {
				continue
			}
			for up := g; up != nil; up = up.parent {
				up.ledger(device).accounts[counted].refusals++
			}
			return &LimitError{Group: at.path, Device: device, Resource: counted, Use: use, Limit: limit, Request: n}
		}
	}
	return nil
}

func (g *Group) add(device string, r Resource, n int64) {
	l := g.ledger(device)
	for counted := range r.counts().all {
		a := &l.accounts[counted]
		a.use += n
		a.peak = max(a.peak, a.use)
	}
}

// Release gives the amount back to the groups that were charged. Later calls do
// nothing, and neither does a call on a nil Charge.
func (c *Charge) Release() {
	if c == nil || c.payer == nil {
		return
	}
	c.payer.tree.mu.Lock()
	defer c.payer.tree.mu.Unlock()
	if c.released {
		return
	}
	c.released = true
	for at := c.payer; at != nil; at = at.parent {
		at.charges--
		at.add(c.device, c.resource, -c.n)
		if at.removed && at.charges == 0 {
			at.parent.lingering = slices.DeleteFunc(at.parent.lingering, func(g *Group) bool { return g == at })
		}
	}
}

// A LimitError reports a charge that would have passed a limit, either of a
// [Group] or of the kernel's rdma cgroup. Find it with errors.As.
type LimitError struct {
	// Group is the path of the group whose limit was hit, which may be an
	// ancestor of the one charged. With Kernel it is the cgroup's path, or
	// empty if no cgroup that this process can see is at its limit; Use and
	// Limit are then unknown.
	Group    string
	Device   string
	Resource Resource
	Use      int64 // what Group held
	Limit    int64
	Request  int64 // what was asked for on top of Use
	Kernel   bool  // the kernel's rdma cgroup refused
}

// Error names the limit and says how to raise it.
func (e *LimitError) Error() string {
	if e.Kernel && e.Group == "" {
		return fmt.Sprintf("the kernel's rdma cgroup refuses %d more %v on %s, though no cgroup visible here is at its limit now; "+
			"in a container, run verbline limits on the host", e.Request, e.Resource, e.Device)
	}
	who, remedy := "quota group", "raise the group's limit or release something"
	if e.Kernel {
		who, remedy = "kernel cgroup", "raise it in rdma.max, as verbline limits does"
	}
	return fmt.Sprintf("%s %s refuses %s more %v on %s: limit is %s and use is %s; %s", who, e.Group,
		e.Resource.amount(e.Request), e.Resource, e.Device, e.Resource.amount(e.Limit), e.Resource.amount(e.Use), remedy)
}
