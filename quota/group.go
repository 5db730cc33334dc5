// Package quota counts and limits the resources that connections take from a device,
// such as an RDMA adapter's queues, or shared memory. It keeps one tenant of a
// process, such as a customer or a workload, from using up what the others need.
//
// A [Group] holds limits, and counts what is used under them. Groups form a tree that
// behaves like Linux's rdma cgroups, but inside one process and with more kinds of
// resource. A charge counts against a group and all its ancestors, and is refused if
// it would pass a limit in any of them. Lowering a limit takes nothing away.
//
// A program usually makes a child of its Node's group for each tenant, calls
// [Group.SetLimits] on it, and puts it in a verbline.Dialer or verbline.ListenConfig.
// Package verbline then charges the group when it sets up a connection or grows a
// buffer, and never for a single message.
package quota

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"
)

// ErrRemoved is matched by the error of a charge, limit or child that is
// refused because its group has been removed.
var ErrRemoved = errors.New("group has been removed")

// A tree holds what its groups share.
type tree struct {
	root *Group

	// One lock makes a charge atomic along its whole path, so that a charge
	// which is going to fail never causes another to be refused.
	mu      sync.Mutex             // guards devices, and every group's mutable fields
	devices map[string]resourceSet // the types that each device has enabled
}

// A Group is a set of limits, with a count of what is used under them. Groups form a
// tree. Make one with [NewRoot] or [Group.NewChild]. Its methods are safe for
// concurrent use.
type Group struct {
	tree   *tree
	parent *Group
	path   string

	// Guarded by tree.mu.
	live      map[string]*Group // children, by name
	lingering []*Group          // removed children that still hold charges
	ledgers   map[string]*ledger
	charges   int // unreleased charges, here and below
	removed   bool
}

// NewRoot returns the root of a new tree, with no devices and no limits.
func NewRoot() *Group {
	t := &tree{devices: map[string]resourceSet{}}
	t.root = newGroup(t, nil, "/")
	return t.root
}

func newGroup(t *tree, parent *Group, path string) *Group {
	return &Group{tree: t, parent: parent, path: path, live: map[string]*Group{}, ledgers: map[string]*ledger{}}
}

// NewChild adds a group below g, with no limits of its own. The name is up to
// 255 bytes of printable text without a slash, and unique among g's children.
func (g *Group) NewChild(name string) (*Group, error) {
	if name == "" || name == "." || name == ".." || len(name) > 255 || !utf8.ValidString(name) ||
		strings.ContainsFunc(name, func(c rune) bool { return c == '/' || !unicode.IsPrint(c) }) {
		return nil, fmt.Errorf("quota: %.40q cannot name a group: use 1 to 255 bytes of printable text without a slash", name)
	}
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	if g.removed {
		return nil, g.removedError()
	}
	if g.live[name] != nil {
		return nil, fmt.Errorf("quota: group %s already exists", g.live[name].path)
	}
	child := newGroup(g.tree, g, path.Join(g.path, name))
	g.live[name] = child
	return child, nil
}

// Root returns the root of g's tree.
func (g *Group) Root() *Group { return g.tree.root }

// Path returns g's place in its tree: "/" for the root, "/a/b" further down.
func (g *Group) Path() string { return g.path }

// Children returns g's children in order of name. A removed child is among
// them for as long as it holds a charge, after any live child of its name.
func (g *Group) Children() []*Group {
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	children := append(slices.Collect(maps.Values(g.live)), g.lingering...)
	slices.SortStableFunc(children, func(a, b *Group) int { return strings.Compare(a.path, b.path) })
	return children
}

// Remove takes g out of its tree, lifts its limits and frees its name. The group takes
// no new charges. Those that it holds stay valid, and count against its ancestors
// until they are released. You cannot remove the root, or a group that still has
// children which are not removed. Removing g again does nothing.
func (g *Group) Remove() error {
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	switch {
	case g.removed:
		return nil
	case g.parent == nil:
		return errors.New("quota: the root group cannot be removed")
	case len(g.live) > 0:
		return fmt.Errorf("quota: group %s has children: remove them first", g.path)
	}
	g.removed = true
	for _, l := range g.ledgers {
		l.limited = 0
	}
	delete(g.parent.live, path.Base(g.path))
	if g.charges > 0 {
		g.parent.lingering = append(g.parent.lingering, g)
	}
	return nil
}

func (g *Group) removedError() error { return fmt.Errorf("quota: %s: %w", g.path, ErrRemoved) }

// Register says which resources a device has, so that any group in g's tree can be
// charged for them. Package verbline calls it for the devices that it opens. A second
// call for the same device adds to the resources. Limits that were set before the
// device was registered take effect now.
func (g *Group) Register(device string, types ...Resource) error {
	if err := checkDevice(device); err != nil {
		return fmt.Errorf("quota: %w", err)
	}
	if len(types) == 0 {
		return fmt.Errorf("quota: device %s enables no resource type", device)
	}
	var enabled resourceSet
	for _, r := range types {
		if r >= numResources {
			return fmt.Errorf("quota: device %s cannot enable %v: the resources are %v", device, r, allResources)
		}
		enabled |= r.counts()
	}
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	g.tree.devices[device] |= enabled
	return nil
}

// SetLimits sets the limits that text gives, in the format of [ParseLimits]. On an
// error it sets none of them. Limits that the text does not mention keep their values.
// A limit may be below the current use, and then only refuses new charges.
//
// A limit on a resource that the device does not have is an error. If the device is
// not registered yet, SetLimits cannot check that, and keeps the limit. Should the
// device turn out to lack the resource, all of g's charges to that device fail until
// the limit is set to max.
func (g *Group) SetLimits(text string) error {
	limits, err := ParseLimits(text)
	if err != nil {
		return err
	}
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	if g.removed {
		return g.removedError()
	}
	for _, l := range limits {
		if enabled, known := g.tree.devices[l.Device]; known && l.Value != Max && !enabled.has(l.Resource) {
			return fmt.Errorf("line %d: %w", l.Line, notEnabled(l.Device, 1<<l.Resource, enabled))
		}
	}
	for _, l := range limits {
		g.ledger(l.Device).setLimit(l.Resource, l.Value)
	}
	return nil
}

func notEnabled(device string, asked, enabled resourceSet) error {
	return fmt.Errorf("device %s does not count %v: it counts %v", device, asked, enabled)
}

// Usage is a group's account of one resource on one device. Use, Peak and
// Refusals include the group's descendants.
type Usage struct {
	Device   string   `json:"device"`
	Resource Resource `json:"resource"`
	Use      int64    `json:"use"`
	Peak     int64    `json:"peak"`
	Limit    int64    `json:"limit"`    // the group's own, or Max; an ancestor's may be lower
	Refusals int64    `json:"refusals"` // charges refused for want of this resource, whoever's limit it was
}

// Usage returns a consistent snapshot of g's use and limits, in order of device and
// resource. It has an entry for each resource of each registered device, and one for
// each limit on a device that is not registered yet.
func (g *Group) Usage() []Usage {
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	shown := maps.Clone(g.tree.devices)
	for device, l := range g.ledgers {
		shown[device] |= l.limited
	}
	var usage []Usage
	for _, device := range slices.Sorted(maps.Keys(shown)) {
		l := g.ledgers[device]
		if l == nil {
			l = new(ledger)
		}
		for r := range shown[device].all {
			a := l.accounts[r]
			usage = append(usage, Usage{device, r, a.use, a.peak, l.limit(r), a.refusals})
		}
	}
	return usage
}
