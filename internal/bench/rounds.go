package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/verbline/verbline"
)

const (
	defaultRounds = 5
	// roundsBudget is the time that all rounds share, warm-up included, unless
	// Options say otherwise. Set-up comes on top; no round starts that would
	// end after runBudget.
	roundsBudget = 11 * time.Second
	runBudget    = 17 * time.Second
	longestRound = 200 * time.Millisecond
	// stallTimeout is how long a round may overrun before its peer counts as stuck.
	stallTimeout = time.Minute
)

// Options select what to measure.
type Options struct {
	Cases []Case
	// Paths must all be available. If there are none, every available path is
	// measured and Skipped hears of the others.
	Paths []verbline.Path
	// Rounds and Length, the time of one case on one path in one round, are
	// chosen to end within 20 seconds if they are zero.
	Rounds int
	Length time.Duration

	Skipped  func(what string, why error)
	Progress func(done, total int)
}

// A Row gives the medians, over all rounds, of one case on one path. Latency
// sets the round-trip times, Rate the messages and Bandwidth the bytes.
type Row struct {
	Path     string `json:"path"`
	Device   string `json:"device,omitempty"`
	Software bool   `json:"software,omitempty"` // the device is not an adapter
	Case
	Ranks  int `json:"ranks,omitempty"`
	Rounds int `json:"rounds"`
	// Callers is how many goroutines call at once.
	Callers int `json:"callers,omitempty"`
	// EndsOnly says that only the first and last bytes of each message are touched.
	EndsOnly bool `json:"ends_only,omitempty"`

	RTTP50            float64 `json:"rtt_p50_ns,omitempty"`
	RTTP99            float64 `json:"rtt_p99_ns,omitempty"`
	Batch             int     `json:"timed_in_batches_of,omitempty"`
	MessagesPerSecond float64 `json:"messages_per_second,omitempty"`
	BytesPerSecond    float64 `json:"bytes_per_second,omitempty"`
}

// A subject is one path, ready to be measured.
type subject struct {
	path  verbline.Path
	label Row
	round func(ctx context.Context, c Case, length time.Duration) (Sample, error)
}

// An attempt makes a subject, or says why there is none.
type attempt struct {
	what string
	path verbline.Path
	open func() (subject, error)
}

func (o Options) wants(path verbline.Path) bool {
	return len(o.Paths) == 0 || slices.Contains(o.Paths, path)
}

// allows reports whether node's settings let path be tried. Naming paths
// overrides them.
func (o Options) allows(node *verbline.Node, path verbline.Path) bool {
	return len(o.Paths) > 0 || slices.Contains(node.Config().Paths, path)
}

// subjects makes the attempts that o wants. A path may have several, and is
// missing only if they all fail.
func (o Options) subjects(attempts []attempt) ([]subject, error) {
	var subjects []subject
	failures := make([]error, len(attempts))
	for i, a := range attempts {
		if !o.wants(a.path) {
			continue
		}
		s, err := a.open()
		if failures[i] = err; err == nil {
			s.path, s.label.Path = a.path, a.path.String()
			subjects = append(subjects, s)
		}
	}
	var fatal []error
	for i, a := range attempts {
		found := slices.ContainsFunc(subjects, func(s subject) bool { return s.path == a.path })
		if failures[i] != nil && (len(subjects) == 0 || len(o.Paths) > 0 && !found) {
			fatal = append(fatal, fmt.Errorf("%s: %w", a.what, failures[i]))
		}
	}
	if len(fatal) > 0 {
		return nil, errors.Join(fatal...)
	}
	for i, a := range attempts {
		if failures[i] != nil && o.Skipped != nil {
			o.Skipped(a.what, failures[i])
		}
	}
	return subjects, nil
}

// interleave measures every case on every subject once in each round, so that
// a change in the machine's mood touches all of them alike.
func (o Options) interleave(ctx context.Context, began time.Time, attempts []attempt) ([]Row, error) {
	subjects, err := o.subjects(attempts)
	if err != nil {
		return nil, err
	}
	samples := make([][]Sample, len(o.Cases)*len(subjects))
	if len(samples) == 0 {
		return nil, errors.New("nothing to measure")
	}
	rounds, length := o.Rounds, o.Length
	if rounds == 0 {
		rounds = defaultRounds
	}
	if length == 0 {
		length = min(roundsBudget*4/5/time.Duration(rounds*len(samples)), longestRound)
	}
	for round := range rounds {
		start := time.Now()
		for i := range samples {
			c, s := o.Cases[i/len(subjects)], subjects[i%len(subjects)]
			sample, err := s.bounded(ctx, c, length)
			if err != nil {
				return nil, fmt.Errorf("%s over %s: %w", c, s.path, err)
			}
			samples[i] = append(samples[i], sample)
			if o.Progress != nil {
				o.Progress(round*len(samples)+i+1, rounds*len(samples))
			}
		}
		if o.Rounds == 0 && o.Length == 0 && time.Since(began)+time.Since(start) > runBudget {
			break
		}
	}
	rows := make([]Row, len(samples))
	for i := range rows {
		rows[i] = summarise(subjects[i%len(subjects)].label, o.Cases[i/len(subjects)], samples[i])
	}
	return rows, nil
}

func (s subject) bounded(ctx context.Context, c Case, length time.Duration) (Sample, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, 2*length+stallTimeout, errors.New("the peer has stopped answering"))
	defer cancel()
	sample, err := s.round(ctx, c, length)
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return sample, err
}

func summarise(row Row, c Case, samples []Sample) Row {
	median := func(figure func(Sample) float64) float64 {
		figures := make([]float64, len(samples))
		for i, s := range samples {
			figures[i] = figure(s)
		}
		return Median(figures)
	}
	row.Case, row.Rounds, row.Callers, row.EndsOnly = c, len(samples), c.callers(), c.API == Loan
	switch c.Test {
	case Latency:
		row.RTTP50 = median(func(s Sample) float64 { return s.P50 })
		row.RTTP99 = median(func(s Sample) float64 { return s.P99 })
		row.Batch = int(median(func(s Sample) float64 { return float64(s.Batch) }))
	case Rate:
		row.MessagesPerSecond = median(Sample.PerSecond)
	case Bandwidth:
		row.BytesPerSecond = median(Sample.PerSecond) * float64(c.Size)
	}
	return row
}
