//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/bench"
)

// results holds the outcome of each trial, by name.
type results map[string]outcome

type outcome struct {
	Rounds     []figures
	Placements []placement // of each round
	Spreads    []*spread   // of each round, if they are to be pooled
	Error      string      `json:",omitempty"` // what ended it early
}

// resultsPrefix marks the line of conduct's output, among whatever else a guest prints.
const resultsPrefix = "results: "

// collect runs a command that calls conduct, and adds what it found.
func (r results) collect(cmd *exec.Cmd, err error) error {
	if err != nil {
		return err
	}
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, os.Stderr
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("%w; a network namespace needs root, or user namespaces", err)
	}
	err = cmd.Wait()
	for line := range bytes.Lines(output.Bytes()) {
		if text, ok := bytes.CutPrefix(line, []byte(resultsPrefix)); ok && err == nil {
			return json.Unmarshal(text, &r)
		}
	}
	return errors.Join(fmt.Errorf("no results came back\n%s", &output), err)
}

// A starter provides one end of a trial.
type starter func(context.Context, *trial) (*bench.Child, error)

// conduct carries out a plan, and prints the results.
func conduct(ctx context.Context, encodedPlan string, startFar starter) error {
	var p plan
	if err := json.Unmarshal([]byte(encodedPlan), &p); err != nil {
		return err
	}
	all, start := make(results), time.Now()
	for round := 1; round <= p.Rounds; round++ {
		fmt.Fprintf(os.Stderr, "round %d of %d, after %s\n", round, p.Rounds, time.Since(start).Round(time.Second))
		for _, name := range p.Trials {
			t, o := trialNamed(name), all[name]
			if o.Error != "" || t.once && round > 1 {
				continue
			}
			if t.guests { // only seen if the guests fail, when it says where
				fmt.Fprintf(os.Stderr, "%s, after %s\n", name, time.Since(start).Round(time.Second))
			}
			f, r, err := p.take(ctx, t, round, startFar)
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if err != nil {
				o.Error = err.Error()
				fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
			} else {
				o.Rounds, o.Placements = append(o.Rounds, f), append(o.Placements, r.Placement)
				if r.Spread != nil {
					o.Spreads = append(o.Spreads, r.Spread)
				}
			}
			all[name] = o
		}
		slices.Reverse(p.Trials)
	}
	fmt.Print(resultsPrefix)
	return json.NewEncoder(os.Stdout).Encode(all)
}

// A pair is the two processes of one measurement. After an error, it asks
// nothing more of them.
type pair struct {
	ctx       context.Context
	near, far *bench.Child
	err       error
}

func (p *pair) ask(child *bench.Child, o order, reply any) {
	if p.err == nil {
		p.err = child.Ask(p.ctx, o, reply)
	}
}

func (p *pair) weigh() (u usages) {
	p.ask(p.far, order{Verb: weigh}, &u.far)
	p.ask(p.near, order{Verb: weigh}, &u.near)
	return u
}

// take measures t once.
func (p plan) take(ctx context.Context, t *trial, round int, startFar starter) (_ figures, r ran, _ error) {
	length := p.Length * time.Duration(max(t.stretch, 1))
	if t.once {
		length *= time.Duration(p.Rounds)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, 2*time.Minute+2*length, errors.New("timed out"))
	defer cancel()
	far, err := startFar(ctx, t)
	if err != nil {
		return nil, r, err
	}
	defer far.Stop()
	near, err := startWorker(ctx, t)
	if err != nil {
		return nil, r, err
	}
	defer near.Stop()

	ends := &pair{ctx: ctx, near: near, far: far}
	var addr string
	var empty, full, before, after usages
	ends.ask(far, order{Verb: serve, Trial: t.name, Length: length}, &addr)
	if t.conns > 0 {
		empty = ends.weigh()
	}
	if t.hogs { // each end starts them with its first order
		shiftPhase(ctx)
	}
	ends.ask(near, order{Verb: prepare, Trial: t.name, Length: length, Addr: addr}, nil)
	if p.Profile != "" && t.peer == nil {
		stem := filepath.Join(p.Profile, regexp.MustCompile(`\W+`).ReplaceAllString(t.name, "-"))
		ends.ask(far, order{Verb: profile, File: fmt.Sprintf("%s.server.%d.pprof", stem, round)}, nil)
		ends.ask(near, order{Verb: profile, File: fmt.Sprintf("%s.client.%d.pprof", stem, round)}, nil)
	}
	ends.ask(far, order{Verb: count}, nil) // its first answer of this type allocates
	ends.ask(far, order{Verb: count}, &before.far)
	ends.ask(near, order{Verb: run}, &r)
	ends.ask(far, order{Verb: count}, &after.far)
	before.near, after.near = r.Before, r.After
	ends.ask(far, order{Verb: profile}, nil)
	ends.ask(near, order{Verb: profile}, nil)
	if t.conns > 0 {
		full = ends.weigh()
	}
	if ends.err != nil {
		return nil, r, ends.err
	}
	f := figuresOf(t, r.Sample, before, after)
	if t.conns > 0 {
		f[resident] = growth(empty, full) / float64(t.conns)
	}
	return f, r, nil
}
