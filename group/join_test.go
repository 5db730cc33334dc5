package group

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/quota"
)

func env(settings ...string) func(string) string {
	return func(name string) string {
		for _, setting := range slices.Backward(settings) {
			if value, ok := strings.CutPrefix(setting, name+"="); ok {
				return value
			}
		}
		return ""
	}
}

func TestEnvironment(t *testing.T) {
	const whole = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=::1 MASTER_PORT=29500 "
	for variables, want := range map[string]string{
		"":                      "0 of 1 at ",
		"RANK=0 WORLD_SIZE=1":   "0 of 1 at ",
		"PMI_FD=9 WORLD_SIZE=4": "0 of 0 at ",
		whole:                   "1 of 4 at [::1]:29500",
		whole + "PMI_FD=9":      "1 of 4 at [::1]:29500",
		whole + "TORCHELASTIC_USE_AGENT_STORE=True": "1 of 4 at [::1]:29501",

		"MASTER_ADDR=localhost":               `RANK is ""`,
		"RANK=0":                              `WORLD_SIZE is ""`,
		whole + "RANK=one":                    `RANK is "one"`,
		whole + "RANK=4":                      "(RANK) is 4",
		whole + "RANK=-1":                     "(RANK) is -1",
		whole + "WORLD_SIZE=0":                "(WORLD_SIZE) is 0",
		whole + "WORLD_SIZE=4097":             "(WORLD_SIZE) is 4097",
		whole + "MASTER_PORT=":                `MASTER_PORT is ""`,
		whole + "MASTER_PORT=0":               "the master",
		whole + "MASTER_PORT=65536":           "the master",
		whole + "MASTER_ADDR=":                "the master",
		whole + "MASTER_ADDR=0.0.0.0":         "the master",
		whole + "VERBLINE_GROUP_ADDR=none7":   `(VERBLINE_GROUP_ADDR) is "none7"`,
		whole + "VERBLINE_GROUP_ADDR=0.0.0.0": "(VERBLINE_GROUP_ADDR) is 0.0.0.0",
	} {
		c, err := Config{}.complete(env(strings.Fields(variables)...))
		got := fmt.Sprintf("%d of %d at %s", c.Rank, c.Size, c.Master)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", variables, got, want)
		}
	}
	set := Config{Rank: 1, Size: 2, Master: "localhost:1", Token: "set", Addr: netip.IPv6Loopback()}
	if got, err := set.complete(env("RANK=0", "VERBLINE_GROUP_TOKEN=other", "VERBLINE_GROUP_ADDR=127.0.0.1")); got != set || err != nil {
		t.Errorf("the environment wins: %+v, %v", got, err)
	}
	if _, err := (Config{Rank: 1}).complete(env()); err == nil {
		t.Error("a Rank without a Size is accepted")
	}
}

func TestMissingErrorText(t *testing.T) {
	err := &MissingError{[]int{1, 3, 4, 5, 9}, context.DeadlineExceeded}
	if got := err.Error(); got != "ranks 1, 3-5, 9 never came: context deadline exceeded" {
		t.Error(got)
	}
}

func expectMissing(t *testing.T, err error, ranks ...int) {
	t.Helper()
	if e, ok := errors.AsType[*MissingError](err); !ok || !slices.Equal(e.Ranks, ranks) {
		t.Errorf("got %v; want %v missing", err, ranks)
	}
}

// start begins a Join, and returns its result and a way to make it give up.
func start(t *testing.T, c Config) (<-chan error, context.CancelFunc) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() {
		g, err := Join(ctx, c)
		if done <- err; err == nil {
			<-ctx.Done()
			g.Close()
		}
	}()
	return done, cancel
}

// arrive brings a rank as far as its control connection.
func arrive(t *testing.T, c Config) *controlConns {
	j := &joining{Config: c, control: newControlConns(c.Rank, c.Size)}
	must(t, j.reachMaster(t.Context(), credentials{c.Rank, c.Size, []byte(c.Token)}))
	return j.control
}

func TestJoinNamesThoseWhoNeverCame(t *testing.T) {
	t.Run("a member gives up", func(t *testing.T) {
		cs := configs(t, 5, overTCP)
		master, _ := start(t, cs[0])
		s := arrive(t, cs[2])
		defer s.close()
		_, err := s.exchange(impatient(t), []byte{0})
		expectMissing(t, err, 1, 3, 4)
		err = <-master
		if expectMissing(t, err, 1, 3, 4); !errors.Is(err, context.DeadlineExceeded) {
			t.Error(err)
		}
	})
	for rank := range 2 {
		t.Run(fmt.Sprint("rank ", rank, " is alone"), func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			defer cancel()
			_, err := Join(ctx, configs(t, 2, overTCP)[rank])
			if expectMissing(t, err, 1-rank); !errors.Is(err, context.DeadlineExceeded) {
				t.Error(err)
			}
		})
	}
}

func TestRankThatDiesWhileJoining(t *testing.T) {
	cs := configs(t, 3, overTCP)
	master, _ := start(t, cs[0])
	arrive(t, cs[1]).close()
	must(t, blames(<-master, 1, syscall.ECONNRESET))
}

func TestStrangersDoNotSpoilAJoin(t *testing.T) {
	cs := configs(t, 3, overTCP)
	for i := range cs {
		cs[i].Token = "secret"
	}
	master, giveUp := start(t, cs[0])
	s := arrive(t, cs[1])
	defer s.close()

	silent, err := net.Dial("tcp", cs[0].Master)
	must(t, err)
	defer silent.Close()
	for want, change := range map[string]func(*Config){
		"VERBLINE_GROUP_TOKEN": func(c *Config) { c.Token = "guess" },
		"WORLD_SIZE":           func(c *Config) { c.Size = 4 },
		"has this rank":        func(c *Config) { c.Rank = 1 },
	} {
		c := cs[2]
		change(&c)
		if _, err := Join(t.Context(), c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	last, _ := start(t, cs[2])
	_, err = s.exchange(t.Context(), []byte{0})
	must(t, err)
	giveUp()
	if <-master == nil || <-last == nil {
		t.Error("joined although rank 1 stopped halfway")
	}
}

func TestMasterPortProblems(t *testing.T) {
	cs := configs(t, 2, overTCP)
	other, err := net.Listen("tcp", cs[0].Master)
	must(t, err)
	defer other.Close()
	if _, err := Join(t.Context(), cs[0]); err == nil || !strings.Contains(err.Error(), "free MASTER_PORT") {
		t.Error(err)
	}
	done, _ := start(t, cs[1])
	for _, reply := range []string{"", "SSH-2.0\r\n"} { // silence is worth another try
		conn, err := other.Accept()
		must(t, err)
		_, _, err = readHello(conn)
		must(t, err)
		_, _ = io.WriteString(conn, reply)
		conn.Close()
	}
	if err := <-done; !errors.Is(err, errStranger) {
		t.Error(err)
	}
}

func TestListenersAreFewAndGuarded(t *testing.T) {
	cs := configs(t, 2, overTCP)
	gs, errs := joinAll(t, cs)
	must(t, errors.Join(errs...))
	if conn, err := net.Dial("tcp", cs[0].Master); err == nil {
		conn.Close()
		t.Error("rank 0 still listens on the master port")
	}
	for rank, g := range gs {
		addr := gs[1-rank].remotes.ranks[rank].addrs.own
		if !addr.Addr().IsLoopback() {
			t.Errorf("rank %d listens on %v", rank, addr)
		}
		conn, err := net.Dial("tcp", addr.String())
		must(t, err)
		defer conn.Close()
		if err := (credentials{1 - rank, 2, nil}).greet(conn, rank); !errors.Is(err, errToken) {
			t.Errorf("a dialer without the job's key: %v", err)
		}
		must(t, gs[1-rank].Send(t.Context(), rank, nil))
		expect(t, g, 1-rank, nil)
	}
}

func sharedUse(node *verbline.Node) int64 {
	for _, u := range node.Quota().Usage() {
		if u.Resource == quota.SharedBytes {
			return u.Use
		}
	}
	return -1
}

func TestSegmentIsCharged(t *testing.T) {
	needLinux(t)
	cs := configs(t, 2, oneSegment)
	gs, errs := joinAll(t, cs)
	must(t, errors.Join(errs...))
	for rank, g := range gs {
		if use := sharedUse(cs[rank].Node); use != g.SharedBytes() || use == 0 || g.remotes != nil {
			t.Errorf("rank %d pays %d for %d bytes", rank, use, g.SharedBytes())
		}
		if must(t, g.Close()); sharedUse(cs[rank].Node) != 0 {
			t.Errorf("rank %d still pays", rank)
		}
	}
}

func TestOneRanksFailureReachesAll(t *testing.T) {
	needLinux(t)
	for culprit := range 3 {
		cs := configs(t, 3, oneSegment)
		must(t, cs[culprit].Node.Quota().SetLimits("shm shared_bytes=1MiB"))
		_, errs := joinAll(t, cs)
		for rank, err := range errs {
			if _, limit := errors.AsType[*quota.LimitError](err); limit != (rank == culprit) ||
				!strings.Contains(fmt.Sprint(err), "shared_bytes") || sharedUse(cs[rank].Node) != 0 {
				t.Errorf("rank %d: %v", rank, err)
			}
			if rank != culprit {
				must(t, blames(err, culprit, nil))
			}
		}
	}
}

func TestContradictorySettings(t *testing.T) {
	needLinux(t)
	_, errs := joinAll(t, configs(t, 3, func(rank int) verbline.Config { return verbline.Config{EagerLimit: 1024 << (rank / 2)} }))
	for rank, err := range errs {
		if !strings.Contains(fmt.Sprint(err), "VERBLINE_EAGER_LIMIT") {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
}
