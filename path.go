package verbline

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/shm"
	"github.com/verbline/verbline/internal/stream"
)

// A Path is a way in which a connection carries its bytes.
type Path uint8

// These are the paths. In a list of allowed paths, PathTCP and PathUnix mean the same:
// package net's own connection, on whichever network is dialled.
const (
	PathSHM  Path = iota + 1 // shared memory
	PathRDMA                 // RDMA, on InfiniBand, RoCE or iWARP
	PathTCP
	PathUnix
)

var pathNames = [...]string{PathSHM: "shm", PathRDMA: "rdma", PathTCP: "tcp", PathUnix: "unix"}

// String returns "shm", "rdma", "tcp" or "unix".
func (p Path) String() string {
	if !p.valid() {
		return fmt.Sprintf("Path(%d)", uint8(p))
	}
	return pathNames[p]
}

// MarshalText returns the path's name.
func (p Path) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads a path's name, in any letter case.
func (p *Path) UnmarshalText(text []byte) error {
	i := slices.Index(pathNames[:], strings.ToLower(string(text)))
	if i < 1 {
		return fmt.Errorf("%q is not a path: choose from shm, rdma and tcp", text)
	}
	*p = Path(i)
	return nil
}

func (p Path) valid() bool { return p >= PathSHM && p <= PathUnix }
func (p Path) plain() bool { return p == PathTCP || p == PathUnix }

// ParsePaths reads a list such as "shm,rdma,tcp".
func ParsePaths(list string) ([]Path, error) {
	var paths []Path
	for name := range strings.SplitSeq(list, ",") {
		var p Path
		if err := p.UnmarshalText([]byte(strings.TrimSpace(name))); err != nil {
			return nil, err
		}
		paths = append(paths, p)
	}
	if err := checkPaths(paths); err != nil {
		return nil, err
	}
	return paths, nil
}

func checkPaths(paths []Path) error {
	for i, p := range paths {
		if !p.valid() {
			return errors.New(p.String() + " is not a path")
		}
		if slices.Contains(paths[:i], p) {
			return errors.New(p.String() + " is listed twice")
		}
	}
	return nil
}

// plainPath returns the path of package net's own connections on a network.
func plainPath(network string) (Path, error) {
	switch network {
	case "tcp", "tcp4", "tcp6":
		return PathTCP, nil
	case "unix":
		return PathUnix, nil
	}
	return 0, net.UnknownNetworkError(network)
}

// connByAddr maps the very net.Addr that each open Conn returns from LocalAddr or
// RemoteAddr to its stream. Those pointers pass through wrappers that hide all else.
var connByAddr sync.Map

// pathOfStream returns the path of a connection's present link.
func pathOfStream(s *stream.Conn) Path {
	switch s.Info().Device {
	case shm.Device:
		return PathSHM
	case tunnel.Device:
		return PathTCP
	case "": // it has dialled again, and package net answered
		return plainPathOf(s.LocalAddr())
	}
	return PathRDMA
}

func plainPathOf(addr net.Addr) Path {
	if addr != nil && addr.Network() == "unix" {
		return PathUnix
	}
	return PathTCP
}

// PathOf returns the path that carries c now. It sees through any wrapper that has a
// NetConn method, as a TLS connection does. It sees through other wrappers while the
// connection is open, provided that their LocalAddr or RemoteAddr returns the inner
// connection's address unchanged.
func PathOf(c net.Conn) Path {
	s, innermost := streamUnder(c)
	if s == nil {
		return plainPathOf(innermost.LocalAddr())
	}
	return pathOfStream(s)
}

// streamUnder returns the connection on a fast path that carries c, or nil. It also
// returns what is left of c without the wrappers that have a NetConn method.
func streamUnder(c net.Conn) (*stream.Conn, net.Conn) {
	for range 16 {
		wrapper, ok := c.(interface{ NetConn() net.Conn })
		if !ok {
			break
		}
		c = wrapper.NetConn()
	}
	if conn, ok := c.(*Conn); ok {
		return conn.stream, c
	}
	for _, addr := range []net.Addr{c.LocalAddr(), c.RemoteAddr()} {
		switch addr.(type) {
		case *net.UnixAddr, *net.TCPAddr: // other types may not be comparable
			if s, ok := connByAddr.Load(addr); ok {
				return s.(*stream.Conn), c
			}
		}
	}
	return nil, c
}
