// Package sys holds the operating-system plumbing that several packages need:
// an epoll set, descriptor passing, sealed memory files, peer credentials, the
// reserve of memory that is left to the program, and annotations for the race detector. Most of it exists only on Linux.
package sys

import (
	"fmt"
	"os/user"
	"strconv"
	"syscall"
)

// Credentials identify the process at the other end of a Unix socket.
type Credentials struct {
	PID      int32
	UID, GID uint32
}

// LookupUsers returns the numbers of users who are given by name or by number.
func LookupUsers(names []string) ([]uint32, error) {
	var ids []uint32
	for _, name := range names {
		id, err := strconv.ParseUint(name, 10, 32)
		if err != nil {
			var found *user.User
			if found, err = user.Lookup(name); err == nil {
				id, err = strconv.ParseUint(found.Uid, 10, 32)
			}
		}
		if err != nil {
			return nil, fmt.Errorf("%q is neither a known user nor a user's number", name)
		}
		ids = append(ids, uint32(id))
	}
	return ids, nil
}

// WithFD calls use with the descriptor of a file or socket, which stays open meanwhile.
func WithFD(c syscall.Conn, use func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = use(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

// An Interest says what an Epoll reports of a descriptor.
type Interest uint8

const (
	// Input is reported once for each arrival, and not for as long as the descriptor is readable.
	Input Interest = iota
	// HangUp is reported once, when the socket's peer has closed it or has died.
	HangUp
)
