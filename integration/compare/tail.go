//go:build linux

package main

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/bench"
)

// Beside CPU-bound goroutines, each end gets to the network once in hogPeriod.
// A call then takes one period or two, as the two processes' clocks happen to
// line up, and a round has too few calls for a 99th percentile. So each round
// draws a new phase, and the percentile is taken over the calls of all rounds.
const (
	hogPeriod   = 20 * time.Millisecond
	spreadSteps = 500
)

func shiftPhase(ctx context.Context) {
	select {
	case <-time.After(rand.N(hogPeriod)):
	case <-ctx.Done():
	}
}

// A spread stands for the times of one round's calls, by evenly spaced quantiles.
type spread struct {
	Calls int64
	Times []float64
}

func spreadOf(times *bench.Histogram, calls int64) *spread {
	s := &spread{Calls: calls}
	for i := range spreadSteps {
		s.Times = append(s.Times, times.Quantile((float64(i)+0.5)/spreadSteps))
	}
	return s
}

// pooledP99 returns the time that a hundredth of all the calls exceed.
func pooledP99(spreads []*spread) float64 {
	type step struct{ time, calls float64 }
	var steps []step
	var slower float64
	for _, s := range spreads {
		slower += float64(s.Calls) / 100
		for _, t := range s.Times {
			steps = append(steps, step{t, float64(s.Calls) / float64(len(s.Times))})
		}
	}
	slices.SortFunc(steps, func(a, b step) int { return cmp.Compare(b.time, a.time) })
	for _, s := range steps {
		if slower -= s.calls; slower < 0 {
			return s.time
		}
	}
	return 0
}
