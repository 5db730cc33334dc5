package group

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/child"
)

const victimSize = 3 << 20

func TestMain(m *testing.M) { child.Main(m, func() { log.Fatal(beVictim()) }) }

// beVictim floods every other rank with large messages until it is killed.
func beVictim() []error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	g, err := Join(ctx, Config{})
	if err != nil {
		return []error{err}
	}
	return all(g.Size(), func(to int) error {
		for i := 0; to != g.Rank(); i++ {
			if err := g.Send(ctx, to, bytes.Repeat([]byte{byte(i)}, victimSize)); err != nil {
				return err
			}
		}
		return nil
	})
}

// withVictim forms a group of three in which one rank is another process, placed
// by the environment, and in the middle of sending.
func withVictim(t *testing.T, victim int, l layout) (survivors []*Group, process *os.Process) {
	cs := configs(t, 3, l)
	host, port, _ := net.SplitHostPort(cs[0].Master)
	var paths []string
	for _, path := range l(victim).Paths {
		paths = append(paths, path.String())
	}
	cmd := child.Self(t)
	cmd.Env = append(cmd.Env, fmt.Sprint("RANK=", victim), "WORLD_SIZE=3",
		"MASTER_ADDR="+host, "MASTER_PORT="+port, "VERBLINE_PATHS="+strings.Join(paths, ","))
	p := child.Start(t, cmd)
	survivors, errs := joinAll(t, append(cs[:victim:victim], cs[victim+1:]...))
	t.Cleanup(func() { _ = p.Kill() }) // before the survivors close, which would wait for it
	must(t, errors.Join(errs...))
	for _, g := range survivors {
		expect(t, g, victim, make([]byte, victimSize))
	}
	return survivors, p.Process
}

func victims(t *testing.T, test func(t *testing.T, victim int, survivors []*Group, process *os.Process)) {
	for name, l := range map[string]layout{"shm": oneSegment, "tcp": overTCP, "mixed": mixed} {
		for _, victim := range []int{0, 2} {
			t.Run(fmt.Sprint(name, "/rank ", victim), func(t *testing.T) {
				survivors, process := withVictim(t, victim, l)
				test(t, victim, survivors, process)
			})
		}
	}
}

// stillTalk has each survivor send the other a large message, which the
// victim's may precede.
func stillTalk(t *testing.T, victim int, gs []*Group) {
	must(t, errors.Join(all(4, func(job int) error {
		g, other := gs[job%2], gs[1-job%2]
		if job < 2 {
			return g.Send(t.Context(), other.Rank(), message(0, 1<<20))
		}
		for {
			switch msg, from, err := g.Recv(t.Context(), nil); {
			case err != nil:
				return err
			case from != victim && bytes.Equal(msg, message(0, 1<<20)):
				return nil
			case from != victim || bytes.Count(msg, msg[:1]) != victimSize:
				return fmt.Errorf("a damaged message from rank %d", from)
			}
		}
	})...))
}

func TestRankKilledMidSend(t *testing.T) {
	victims(t, func(t *testing.T, victim int, gs []*Group, process *os.Process) {
		blocked := make(chan error, 2)
		go func() { blocked <- gs[0].Barrier(t.Context()) }()
		must(t, gs[0].Send(t.Context(), victim, nil))
		go func() {
			var err error
			for err == nil {
				err = gs[0].Send(t.Context(), victim, message(0, 1<<20))
			}
			blocked <- err
		}()
		must(t, process.Kill())
		must(t, errors.Join(blames(<-blocked, victim, syscall.ECONNRESET), blames(<-blocked, victim, syscall.ECONNRESET)))
		for _, g := range gs {
			msg, _, err := g.Recv(t.Context(), nil)
			for i := byte(1); err == nil; i++ {
				if bytes.Count(msg, []byte{i}) != victimSize {
					t.Fatalf("message %d is damaged", i)
				}
				msg, _, err = g.Recv(t.Context(), msg)
			}
			for _, err := range []error{err, g.Barrier(t.Context()), g.Send(t.Context(), victim, nil)} {
				must(t, blames(err, victim, syscall.ECONNRESET))
			}
		}
		stillTalk(t, victim, gs)
	})
}

func TestRankStoppedMidSend(t *testing.T) {
	victims(t, func(t *testing.T, victim int, gs []*Group, process *os.Process) {
		must(t, process.Signal(syscall.SIGSTOP))
		stillTalk(t, victim, gs)
	})
}
