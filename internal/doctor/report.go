package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/verbline/verbline"
)

// A Report is everything that an examination found. Its texts may quote peers
// and devices, control characters included.
type Report struct {
	Paths   []PathReport `json:"paths"`
	Devices []Device     `json:"devices"`
	Checks  []Check      `json:"checks"`
	// Rails are the interfaces that are each on an active RDMA port of their own.
	Rails []string `json:"rails"`
	Dial  *Dial    `json:"dial,omitempty"`
	// System and Test are there if the self-test was asked for.
	System *System   `json:"system,omitempty"`
	Test   *SelfTest `json:"test,omitempty"`
}

// Healthy reports whether no check found a problem.
func (r *Report) Healthy() bool {
	return !slices.ContainsFunc(r.Checks, func(c Check) bool { return c.Level == Problem })
}

// A PathReport says whether a path carried data within this host.
type PathReport struct {
	Path   verbline.Path `json:"path"`
	Works  bool          `json:"works"`
	Detail string        `json:"detail"`
}

// A Device is an RDMA device. The transport and ports of one that is not usable are unknown.
type Device struct {
	Name      string `json:"name"`
	Usable    bool   `json:"usable"`
	Transport string `json:"transport,omitempty"`
	Driver    string `json:"driver,omitempty"` // the kernel's; a software device has none
	Model     string `json:"model,omitempty"`
	Firmware  string `json:"firmware,omitempty"`
	Ports     []Port `json:"ports,omitempty"`
}

// A Port is one port of a device.
type Port struct {
	Number    int    `json:"number"`
	Active    bool   `json:"active"`
	Interface string `json:"interface,omitempty"`
	MTU       int    `json:"mtu,omitempty"` // of RDMA's payload, if known
	// DefaultTOS is the host's traffic class for a RoCE port, if known.
	DefaultTOS *int `json:"default_tos,omitempty"`
	// Addresses are those that the connection manager places on the port.
	Addresses []netip.Addr `json:"addresses"`
}

// Level says how much a check's finding matters.
type Level string

// The levels.
const (
	OK      Level = "ok"
	Note    Level = "note"    // normal, and worth knowing
	Warning Level = "warning" // works, but may not under load
	Problem Level = "problem" // something that is here cannot be used
)

// A Check is one finding. Its detail gives the cause and then, after "; ",
// what to change.
type Check struct {
	Name   string `json:"name"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
}

func check(name string, level Level, format string, args ...any) Check {
	return Check{Name: name, Level: level, Detail: fmt.Sprintf(format, args...)}
}

// A Dial is the outcome of connecting to an address.
type Dial struct {
	Address string        `json:"address"`
	Path    verbline.Path `json:"path,omitzero"` // zero if the dial failed
	Device  string        `json:"device,omitempty"`
	Error   string        `json:"error,omitempty"`
	Passed  []Passed      `json:"passed"`
}

// Passed is a path that a dial did not take.
type Passed struct {
	Path   verbline.Path   `json:"path"`
	Reason verbline.Reason `json:"reason"`
	Detail string          `json:"detail"`
}

// Reasons for a path that was never tried.
const (
	notAllowed verbline.Reason = "not_allowed"
	notNeeded  verbline.Reason = "not_needed"
)
