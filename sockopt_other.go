//go:build !linux

package verbline

import (
	"net"
	"syscall"
)

// No fast path runs here, so no option can matter to one.

func boundToDevice(syscall.RawConn) bool    { return false }
func onlyIPv6(syscall.RawConn) bool         { return false }
func reusesPort(syscall.RawConn) bool       { return false }
func inOtherNamespace(syscall.RawConn) bool { return false }
func hasBacklog(socket) bool                { return false }

func reservePort(*net.TCPAddr, bool) (release func(), err error) { return func() {}, nil }
