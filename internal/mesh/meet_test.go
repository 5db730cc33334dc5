//go:build linux

package mesh

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"net"
	"os"
	"strings"
	"testing"
)

func meet(t *testing.T, i Invitation) *Meeting {
	t.Helper()
	m, err := Meet(t.Context(), i)
	must(t, err)
	t.Cleanup(m.Close)
	return m
}

func TestGoldenPacket(t *testing.T) {
	i := Invitation{Key: []byte("key"), Rank: 258, Users: []uint32{1000, 0, 1000}}
	const want = "564c474d" + "0101" + "000000000000" + "02010000" + "646b8eac0c4ae4178299c9bd924e2bf073dfb07e024901a8c864f65b9462bf0d"
	if got := hex.EncodeToString(i.packet(packetHello)); got != want {
		t.Errorf("packet %s", got)
	}
	if got := i.name(); got != "@verbline/group/2ae37d75f8bc7bf2bd7653117e80221e" {
		t.Errorf("name %s", got)
	}
}

func FuzzPacket(f *testing.F) {
	i := invitation("key", 3)
	f.Add(i.packet(packetHello))
	f.Add(i.packet(packetWelcome))
	f.Add(invitation("other", 3).packet(packetHello))
	f.Add(append([]byte("VLGM\x02"), i.packet(packetHello)[5:]...))
	f.Fuzz(func(t *testing.T, b []byte) {
		good := i.packet(packetHello)
		if rank, err := i.parse(b, packetHello); err == nil && (rank < 0 || string(b[:6]) != string(good[:6]) || string(b[16:48]) != string(good[16:])) {
			t.Fatalf("%x passes as rank %d", b, rank)
		}
	})
}

func TestOnlyOneJobAndOneCircleOfUsersMeet(t *testing.T) {
	key := rand.Text()
	wider := invitation(key, 3)
	wider.Users = append(wider.Users, wider.Users[0]+1)
	for want, i := range []Invitation{invitation(key, 0), invitation("other"+key, 1), invitation(key, 2), wider} {
		if want == 2 {
			want = 0
		}
		if got := meet(t, i).Leader(); got != want {
			t.Errorf("rank %d follows %d", i.Rank, got)
		}
	}
}

// helloTo tries the leader's socket with the given packets' invitation.
func helloTo(t *testing.T, leader *Meeting, as Invitation, fds ...int) error {
	conn, err := net.DialUnix("unixpacket", nil, leader.listener.Addr().(*net.UnixAddr))
	must(t, err)
	defer conn.Close()
	d := handshakeConn{as, conn}
	if err := d.send(t.Context(), packetHello, fds...); err != nil {
		return err
	}
	_, _, err = d.receive(t.Context(), packetWelcome, 0)
	return err
}

func TestLeaderTurnsStrangersAway(t *testing.T) {
	key := rand.Text()
	leader := meet(t, invitation(key, 0))
	must(t, helloTo(t, leader, invitation(key, 1), leader.wakeFD))
	for name, err := range map[string]error{
		"rank taken":  helloTo(t, leader, invitation(key, 1), leader.wakeFD),
		"wrong token": helloTo(t, leader, invitation("guess", 2), leader.wakeFD),
		"no wakeFD":   helloTo(t, leader, invitation(key, 2)),
		"two wakeFDs": helloTo(t, leader, invitation(key, 2), leader.wakeFD, leader.wakeFD),
	} {
		if !errors.Is(err, ErrAbandoned) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestBothEndsCheckTheUser(t *testing.T) {
	i := Invitation{Key: []byte(rand.Text()), Users: []uint32{uint32(os.Geteuid()) + 1}}
	leader := meet(t, i)
	i.Rank = 1
	if err := helloTo(t, leader, i, leader.wakeFD); !errors.Is(err, ErrAbandoned) {
		t.Errorf("the leader admits an unlisted user: %v", err)
	}
	if _, err := Meet(t.Context(), i); err == nil || !strings.Contains(err.Error(), "VERBLINE_SHM_USERS") {
		t.Errorf("a follower follows an unlisted user: %v", err)
	}
}

func openFiles(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func TestFailedBuildsLeaveNothing(t *testing.T) {
	usual(t, 1)[0].Close() // starts the runtime's poller
	before := openFiles(t)
	plan := mustPlan(t, 2, 64, 64)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for name, try := range map[string]func(*testing.T, *Meeting, *Meeting) error{
		"never came": func(t *testing.T, leader, _ *Meeting) error {
			_, err := leader.Build(t.Context(), []int{0, 7}, plan)
			return err
		},
		"canceled": func(_ *testing.T, _, follower *Meeting) error {
			_, err := follower.Build(cancelled, []int{0, 1}, plan)
			return err
		},
		"bytes, not": func(t *testing.T, leader, follower *Meeting) error {
			abandoned := make(chan error)
			go func() {
				_, err := leader.Build(t.Context(), []int{0, 1}, plan)
				abandoned <- err
			}()
			_, err := follower.Build(t.Context(), []int{0, 1}, mustPlan(t, 2, 64, 64<<10))
			if follower.toLeader.conn.Close(); !errors.Is(<-abandoned, ErrAbandoned) {
				t.Error("the leader does not notice")
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			key := rand.Text()
			if err := try(t, meet(t, invitation(key, 0)), meet(t, invitation(key, 1))); err == nil || !strings.Contains(err.Error(), name) {
				t.Error(err)
			}
		})
	}
	for _, m := range usual(t, 3) {
		m.Close()
	}
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	if after := openFiles(t); after != before || strings.Contains(string(maps), "verbline-group") {
		t.Errorf("%d descriptors became %d, with these mappings:\n%s", before, after, maps)
	}
}
