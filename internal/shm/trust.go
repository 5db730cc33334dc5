//go:build linux

package shm

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
)

// unmappedID is what the kernel reports for every user or group that has no
// number in this user namespace, or -1 where all have one.
var unmappedID = sync.OnceValue(func() int64 {
	if mapping, err := os.ReadFile("/proc/self/uid_map"); err == nil && slices.Equal(strings.Fields(string(mapping)), []string{"0", "0", "4294967295"}) {
		return -1
	}
	text, _ := os.ReadFile("/proc/sys/kernel/overflowuid")
	if id, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
		return id
	}
	return 65534
})

// sameID reports whether two numbers surely mean one user, or one group.
func sameID(a, b uint32) bool { return a == b && int64(a) != unmappedID() }

// checkUser decides who may use an abstract socket name, which has no permissions of its own.
func (t *Transport) checkUser(uid uint32) error {
	trusted := func(other uint32) bool { return sameID(uid, other) }
	if trusted(uint32(os.Geteuid())) || slices.ContainsFunc(t.config.Users, trusted) {
		return nil
	}
	if int64(uid) == unmappedID() {
		return unavailable(report.OtherUser, "the peer's user has no number in this user namespace, so it cannot be told from strangers")
	}
	return unavailable(report.OtherUser, "the peer runs as user %d; to share memory, list each end's user in the other's VERBLINE_SHM_USERS", uid)
}

// checkListener is the dialer's check of whom it has reached, before it sends anything.
func (t *Transport) checkListener(fd int, to Address) error {
	peer, err := sys.Peer(fd)
	if err != nil {
		return err
	}
	if to.isFile() {
		// Anyone who can write to the folder could have made the socket beside the file.
		var file unix.Stat_t
		if err := unix.Stat(to.Unix, &file); err != nil {
			return unavailable(report.NoListener, "%s: %w", to.Unix, err)
		}
		if sameID(peer.UID, file.Uid) || peer.UID == 0 {
			return nil
		}
	}
	return t.checkUser(peer.UID)
}

// mayHaveDroppedRoot reports whether the listener was root when it began to listen,
// and /proc does not show that it still is.
func mayHaveDroppedRoot(fd int) bool {
	peer, err := sys.Peer(fd)
	var now unix.Stat_t
	return err == nil && peer.UID == 0 && (unix.Stat("/proc/"+strconv.Itoa(int(peer.PID)), &now) != nil || now.Uid != 0)
}

// checkDialer is the listener's check of who has connected.
func (l *listener) checkDialer(fd int) error {
	peer, err := sys.Peer(fd)
	if err != nil {
		return err
	}
	if !l.address.isFile() {
		return l.transport.checkUser(peer.UID)
	}
	// The socket file's permissions decide as they are now: programs set them after Listen.
	var file unix.Stat_t
	if err := unix.Stat(l.address.Unix, &file); err != nil || idOf(&file) != l.beside {
		return unavailable(report.NoListener, "%s is no longer this listener's socket", l.address.Unix)
	}
	_, err = unix.Getxattr(l.address.Unix, "system.posix_acl_access", nil)
	plainMode := errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP)
	if mayWrite(&file, plainMode, peer.UID, append(peerGroups(fd), peer.GID)) {
		return nil
	}
	return unavailable(report.OtherUser, "the mode of %s does not let user %d write to it", l.address.Unix, peer.UID)
}

// mayWrite applies a file's mode to a user. In doubt it says no, which leaves
// the decision to the kernel: the dialer then tries the file itself.
func mayWrite(file *unix.Stat_t, plainMode bool, uid uint32, groups []uint32) bool {
	switch {
	case sameID(uid, file.Uid):
		return file.Mode&unix.S_IWUSR != 0
	case !plainMode:
		return false
	case slices.ContainsFunc(groups, func(gid uint32) bool { return sameID(gid, file.Gid) }):
		return file.Mode&unix.S_IWGRP != 0
	}
	// The list of groups may be incomplete, so the group's bit must allow it too.
	return file.Mode&unix.S_IWOTH != 0 && file.Mode&unix.S_IWGRP != 0
}

// peerGroups returns the peer's supplementary groups, or none if it cannot.
func peerGroups(fd int) []uint32 {
	groups := make([]uint32, 256)
	size := uint32(4 * len(groups))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_PEERGROUPS,
		uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return nil
	}
	return groups[:size/4]
}

// A fileID tells a file from a later one of the same name.
type fileID struct{ device, inode uint64 }

func idOf(file *unix.Stat_t) fileID { return fileID{uint64(file.Dev), file.Ino} } //nolint:unconvert // Dev is narrower on some CPUs
