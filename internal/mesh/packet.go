package mesh

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

// An Invitation is what a rank needs to find the others on its host.
type Invitation struct {
	Key   []byte   // the job's secret
	Rank  int      // in the whole group
	Users []uint32 // this process's user, and those with whom it may share memory
}

// ErrAbandoned marks a failure whose cause lies with another rank, which
// reports it.
var ErrAbandoned = errors.New("another rank on this host gave up")

// name is the abstract socket at which ranks meet. It depends on the users, so
// ranks meet only if each of them trusts all the others.
func (i Invitation) name() string {
	purpose := "name"
	for _, user := range slices.Compact(slices.Sorted(slices.Values(i.Users))) {
		purpose += fmt.Sprintf(" %d", user)
	}
	sum := i.derive(purpose)
	return fmt.Sprintf("@verbline/group/%x", sum[:16])
}

func (i Invitation) derive(purpose string) [sha256.Size]byte {
	mac := hmac.New(sha256.New, i.Key)
	mac.Write([]byte(purpose))
	return [sha256.Size]byte(mac.Sum(nil))
}

const (
	magic       = "VLGM"
	version     = 1
	packetBytes = 48
	packetFDs   = 128 // the most descriptors in one packet
)

type packetKind uint8

// The packets, in the order of their use. The leader is the rank that took the
// name, and the others are its followers.
const (
	packetHello    packetKind = iota + 1 // from a follower, with its wakeFD
	packetWelcome                        // from the leader
	packetSegment                        // from the leader, with the segment
	packetWakeFDs                        // from the leader, with everyone's; as many packets as it takes
	packetAttached                       // from a follower
)

// packet builds a packet. Its token shows that the sender knows the job's key.
func (i Invitation) packet(kind packetKind) []byte {
	b := append([]byte(magic), version, byte(kind), 0, 0, 0, 0, 0, 0)
	b = binary.LittleEndian.AppendUint32(b, uint32(i.Rank))
	token := i.derive("token")
	return append(b, token[:]...)
}

// parse checks a packet, and returns the sender's rank.
func (i Invitation) parse(b []byte, want packetKind) (int, error) {
	token := i.derive("token")
	switch {
	case len(b) < packetBytes || string(b[:4]) != magic:
		return 0, errors.New("the peer is not a rank")
	case b[4] != version:
		return 0, fmt.Errorf("the peer lays out segments by version %d, and this program by version %d", b[4], version)
	case packetKind(b[5]) != want:
		return 0, fmt.Errorf("the peer sent packet %d in place of %d", b[5], want)
	case !hmac.Equal(b[16:packetBytes], token[:]):
		return 0, errors.New("the peer belongs to another job")
	}
	return int(binary.LittleEndian.Uint32(b[12:]) & (1<<31 - 1)), nil
}
