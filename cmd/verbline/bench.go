package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/units"
)

type benchFlags struct {
	listen             string
	paths, apis, sizes []string
	ranks, rounds      int
	conns              int
	length             time.Duration
	worker             bool
	json               *bool
}

// benchPaths lists what --path accepts.
func benchPaths() []verbline.Path {
	return []verbline.Path{verbline.PathSHM, verbline.PathRDMA, verbline.PathTCP, verbline.PathUnix}
}

func newBenchCommand() *cobra.Command {
	var f benchFlags
	cmd := &cobra.Command{
		Use:   "bench [ADDR | --listen ADDR]",
		Short: "Measure every available path beside plain TCP and Unix sockets",
		Long: `Bench starts a second process and measures round trips, message rate and
bandwidth on every path that works here, in under 20 seconds. Each figure is the
median of interleaved rounds, each after a warm-up. With ADDR, the far end is
'verbline bench --listen' there, which serves whoever can reach it.

Each message is one call at each end. A round trip reads the clock once, while
its message is under way, and nothing is subtracted. Remote rows are one-sided
reads; those too quick to time singly are timed in batches. Call rows echo a
request, from one caller or up to 64. Loan rows touch only the ends of each
message. A lease row grants a range, has the peer read it, and ends the lease.

Rows marked "software" run RDMA's protocol on the CPU, and say nothing about
an adapter.

With --ranks, N processes form a group: round trips are between two of them, and
rate and bandwidth are the sum of all sending to all.`,
		Example: `  verbline bench
  verbline bench --path shm,unix --api stream --size 4k,64k
  verbline bench --path shm,tcp --api stream --conns 64
  verbline bench --ranks 8 --json
  verbline bench --listen :9000      # on one host, and on another:
  verbline bench 192.0.2.7:9000`,
		Args: cobra.MaximumNArgs(1),
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVarP(&f.listen, "listen", "l", "", "be the far end on `ADDR`, until interrupted")
	flags.StringSliceVar(&f.paths, "path", nil, "measure only these `paths`: shm, rdma, tcp, unix")
	flags.StringSliceVar(&f.apis, "api", nil, "measure only these `interfaces`: stream, message, remote (the default); call, loan, lease")
	flags.StringSliceVar(&f.sizes, "size", nil, "message `sizes` for every test (default 64, and 1MiB for bandwidth)")
	flags.IntVar(&f.ranks, "ranks", 0, "measure a group of `N` processes")
	flags.IntVar(&f.conns, "conns", 1, "do each test on `N` connections at once, and add up their rates")
	flags.IntVar(&f.rounds, "rounds", 0, "take the median of `N` rounds (default 5)")
	flags.DurationVar(&f.length, "time", 0, "length of one measurement in one round (default: to fit in 20s)")
	flags.BoolVar(&f.worker, "worker", false, "be the second process")
	flags.Lookup("worker").Hidden = true
	f.json = jsonFlag(cmd)
	_ = cmd.RegisterFlagCompletionFunc("path", cobra.FixedCompletions(names(benchPaths()), cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("api", cobra.FixedCompletions(names(bench.APIs()), cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (f *benchFlags) run(cmd *cobra.Command, args []string) error {
	ctx := cmd.Context()
	if f.worker {
		signal.Ignore(os.Interrupt) // the parent hears it too, and decides
		return bench.Work(ctx, cmd.InOrStdin(), cmd.OutOrStdout())
	}
	addr, err := listenOrDial(f.listen, args)
	if err == nil && addr != "" {
		err = checkHostPort(addr)
	}
	if err != nil {
		return err
	}
	options, err := f.options(cmd, addr)
	if err != nil {
		return err
	}
	node, err := verbline.Open(verbline.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	if f.listen != "" {
		config := verbline.ListenConfig{Node: node, Paths: options.Paths}
		ln, err := config.Listen(ctx, "tcp", addr)
		if err != nil {
			return err
		}
		announce(cmd.ErrOrStderr(), ln)
		return bench.Serve(ctx, node, ln)
	}

	stderr := cmd.ErrOrStderr()
	status := newStatusLine(stderr)
	options.Progress = func(done, total int) {
		status.show(fmt.Sprintf("measuring %3d%% %s", 100*done/total, bar(float64(done)/float64(total), barWidth)))
	}
	options.Skipped = func(what string, why error) {
		fmt.Fprintln(stderr, paletteFor(stderr).dim("not measured: "+what+": "+clean(why.Error())))
	}
	rows, err := f.measure(ctx, node, addr, options)
	status.clear()
	if err != nil {
		return err
	}
	if *f.json {
		return writeJSON(cmd.OutOrStdout(), rows)
	}
	return writeBenchTable(cmd.OutOrStdout(), rows)
}

func (f *benchFlags) measure(ctx context.Context, node *verbline.Node, addr string, options bench.Options) ([]bench.Row, error) {
	if addr != "" {
		return bench.Against(ctx, node, addr, options)
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	launch := func() *exec.Cmd { return exec.Command(self, "bench", "--worker") }
	if f.ranks > 0 {
		return bench.Ranks(ctx, node, launch, f.ranks, options)
	}
	return bench.Local(ctx, node, launch, options)
}

// options checks the flags, and turns them into what to measure.
func (f *benchFlags) options(cmd *cobra.Command, addr string) (o bench.Options, err error) {
	given := cmd.Flags().Changed
	for _, name := range []string{"api", "size", "conns", "ranks", "rounds", "time", "json"} {
		if f.listen != "" && given(name) {
			return o, usagef("--%s belongs to the end that dials, not to --listen", name)
		}
	}
	switch {
	case given("listen") && addr == "":
		return o, checkHostPort("")
	case given("ranks") && addr != "":
		return o, usagef("--ranks measures this machine, and takes no address")
	case given("ranks") && (f.ranks < 2 || f.ranks > bench.MaxRanks):
		return o, usagef("--ranks must be from 2 to %d", bench.MaxRanks)
	case given("conns") && given("ranks"):
		return o, usagef("--conns and --ranks exclude each other")
	case f.conns < 1 || f.conns > bench.MaxConns:
		return o, usagef("--conns must be from 1 to %d", bench.MaxConns)
	case given("rounds") && (f.rounds < 1 || f.rounds > 1000):
		return o, usagef("--rounds must be from 1 to 1000")
	case given("time") && (f.length < time.Millisecond || f.length > time.Minute):
		return o, usagef("--time must be from 1ms to 1m")
	}

	paths, apis := benchPaths(), bench.APIs()
	if f.ranks > 0 || addr != "" {
		paths = slices.DeleteFunc(paths, func(p verbline.Path) bool { return p == verbline.PathUnix })
	}
	if f.ranks > 0 {
		apis = []bench.API{bench.Message}
	}
	if o.Paths, err = choose("--path", f.paths, paths); err != nil {
		return o, err
	}
	if len(f.apis) > 0 {
		if apis, err = choose("--api", f.apis, apis); err != nil {
			return o, err
		}
	} else if f.ranks == 0 {
		apis = bench.UsualAPIs()
	}
	var sizes []int
	for _, text := range f.sizes {
		size, err := units.ParseBytes(text)
		if err != nil {
			return o, usagef("--size: %w", err)
		}
		if size < 1 || size > bench.MaxSize {
			return o, usagef("--size must be from 1 B to %s", units.Bytes(bench.MaxSize))
		}
		sizes = append(sizes, int(size))
	}
	slices.Sort(sizes)
	o.Cases, o.Rounds, o.Length = bench.Cases(apis, slices.Compact(sizes)), f.rounds, f.length
	for i := range o.Cases {
		if f.conns > 1 {
			o.Cases[i].Conns = f.conns
		}
	}
	return o, nil
}

// choose returns those of the choices that a flag's words name.
func choose[T comparable](flag string, words []string, choices []T) ([]T, error) {
	var chosen []T
	for _, word := range words {
		i := slices.Index(names(choices), strings.TrimSpace(word))
		if i < 0 {
			return nil, usagef("%s cannot be %q here; choose from %s", flag, word, strings.Join(names(choices), ", "))
		}
		if !slices.Contains(chosen, choices[i]) {
			chosen = append(chosen, choices[i])
		}
	}
	return chosen, nil
}

func names[T any](values []T) []string {
	var words []string
	for _, v := range values {
		words = append(words, fmt.Sprint(v))
	}
	return words
}
