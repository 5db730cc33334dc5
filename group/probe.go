package group

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
)

// probeInterval is long enough for a job that is simply ending to end before the first probe.
const probeInterval = 2 * time.Second

// probeRanks connects to every rank. After rank 0 has gone, nobody announces
// departures, and Recv could otherwise wait for ever.
func (rs *remotes) probeRanks() {
	rs.workers.Go(func() {
		for pause(rs.life, probeInterval) {
			rs.probing.Store(true)
			for _, r := range rs.ranks {
				if r == nil {
					continue
				}
				ctx, cancel := context.WithTimeout(rs.life, probeInterval)
				_, _ = rs.connect(ctx, r) // the attempt may outlast ctx, so dialled judges it
				cancel()
			}
		}
	})
}

// dialled loses r if an attempt to reach it shows that it has gone. The
// greeting is no part of the attempt: a stopped rank stalls there, and lives.
func (rs *remotes) dialled(r *remote, began time.Time, err error) {
	if !rs.probing.Load() {
		return
	}
	timeout := rs.dialer.Node.Config().PeerTimeout
	rs.mu.Lock()
	cause := r.silence.judge(err, began, time.Now(), timeout)
	rs.mu.Unlock()
	if cause != nil {
		rs.lose(r.rank, cause)
	}
}

// A silence is a run of dials to one rank that nothing answered.
type silence struct {
	since time.Time // zero if the last dial was answered
}

// judge takes the outcome of a dial, and returns the rank's end if it shows one.
func (s *silence) judge(err error, began, now time.Time, timeout time.Duration) error {
	// Package net's error holds no paths, and is refused only where nobody listens.
	absent, alive := errors.Is(err, syscall.ECONNREFUSED), err == nil
	if paths := pathErrorsIn(err); len(paths) > 0 {
		absent = paths[len(paths)-1].Reason == verbline.ReasonNoListener
		// A listener that is over its quota or backlog refuses too.
		alive = slices.ContainsFunc(paths, func(e *verbline.PathError) bool {
			return e.Reason != verbline.ReasonNoListener && errors.Is(e, syscall.ECONNREFUSED)
		})
	}
	switch {
	case alive:
		s.since = time.Time{}
		return nil
	case absent:
		// Nothing tells whether a rank that no longer listens left or died.
		return mesh.ErrLeft
	case s.since.IsZero():
		s.since = began
	}
	if now.Sub(s.since) >= timeout {
		return mesh.ErrDied
	}
	return nil
}

// pathErrorsIn lists the failures in err, in the order that the paths were tried.
func pathErrorsIn(err error) (paths []*verbline.PathError) {
	switch e := err.(type) { //nolint:errorlint // errors.As finds only the first
	case *verbline.PathError:
		return append(paths, e)
	case interface{ Unwrap() error }:
		return pathErrorsIn(e.Unwrap())
	case interface{ Unwrap() []error }:
		for _, inner := range e.Unwrap() {
			paths = append(paths, pathErrorsIn(inner)...)
		}
	}
	return paths
}
