package verbline

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"github.com/verbline/verbline/internal/report"
)

// A Reason says in one word why a path was not used. Later releases may add more.
type Reason string

// These are the reasons for which a path may not be used.
const (
	ReasonNoListener   = Reason(report.NoListener)   // nobody serves the address on this path
	ReasonNotLocal     = Reason(report.NotLocal)     // the address is not on this host
	ReasonOtherUser    = Reason(report.OtherUser)    // the peer's user may not share memory
	ReasonNoLibrary    = Reason(report.NoLibrary)    // the RDMA library, libibverbs, is missing, or the build has no cgo
	ReasonNoProvider   = Reason(report.NoProvider)   // libibverbs has no driver for the device
	ReasonNoDevice     = Reason(report.NoDevice)     // there is no RDMA device, or no file for it in /dev
	ReasonNoPermission = Reason(report.NoPermission) // the device file or socket may not be opened
	ReasonNoRoute      = Reason(report.NoRoute)      // the route to the peer uses an interface without RDMA
	ReasonPortDown     = Reason(report.PortDown)     // the device's port has no link
	ReasonTimeout      = Reason(report.Timeout)      // the peer did not answer in time
	ReasonIncompatible = Reason(report.Incompatible) // the peer speaks another protocol, version or MTU
	ReasonRefused      = Reason(report.Refused)      // the listener turned this connection away
	ReasonQuota        = Reason(report.Quota)        // a limit was hit; the error holds a *quota.LimitError
	ReasonMemlock      = Reason(report.Memlock)      // the limit on locked memory (ulimit -l) has been reached
	ReasonResources    = Reason(report.Resources)    // out of descriptors, mappings or memory
	ReasonInUse        = Reason(report.InUse)        // a listener's name or port is taken
	ReasonUnsupported  = Reason(report.Unsupported)  // the system, network or socket options rule the path out
	ReasonFailed       = Reason(report.Failed)       // anything else
)

// A PathError says why a dial or a listener could not use one path. If the allowed
// paths do not include PathTCP, the error of a failed dial or listen holds a PathError
// for each path. Use errors.As to find the first.
type PathError struct {
	Path   Path
	Reason Reason
	Err    error // names the cause and the remedy
}

func newPathError(path Path, err error) *PathError {
	return &PathError{Path: path, Reason: Reason(report.ReasonOf(err)), Err: err}
}

// Error names the path, the cause and the remedy.
func (e *PathError) Error() string { return "over " + e.Path.String() + ": " + e.Err.Error() }

// Unwrap returns Err.
func (e *PathError) Unwrap() error { return e.Err }

// pathErrors is the failure of every path that was tried.
type pathErrors []*PathError

func (all pathErrors) Error() string {
	parts := make([]string, len(all))
	for i, e := range all {
		parts[i] = e.Error()
	}
	return strings.Join(parts, "; ")
}

func (all pathErrors) Unwrap() []error {
	errs := make([]error, len(all))
	for i, e := range all {
		errs[i] = e
	}
	return errs
}

// Timeout is what *net.OpError asks of its Err.
func (all pathErrors) Timeout() bool {
	last := all[len(all)-1]
	return errors.Is(last, context.DeadlineExceeded) || errors.Is(last, syscall.ETIMEDOUT)
}

func unsupported(why string) error {
	return &report.Unavailable{Reason: report.Unsupported, Err: errors.New(why)}
}

var (
	errNoUnixFabric   = unsupported(`network "unix" does not leave the host`)
	errBoundToDevice  = unsupported("the socket is bound to an interface, which this path would bypass")
	errOtherNamespace = unsupported("the socket belongs to another network namespace, and this path would expose it in this one")
)
