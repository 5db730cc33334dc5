package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/units"
)

type planOptions struct {
	procs       int
	eager, frag sizeFlag
	json        *bool
}

type planReport struct {
	Procs           int        `json:"procs"`
	EagerLimit      int        `json:"eager_limit"`
	MaxFragSize     int        `json:"max_frag_size"`
	Items           []planItem `json:"items"`
	TotalBytes      int64      `json:"total_bytes"`
	BytesPerProcess int64      `json:"bytes_per_process"`
}

type planItem struct {
	Name  string `json:"name"`
	Count int64  `json:"count"`
	Size  int64  `json:"size"`
	Bytes int64  `json:"bytes"`
}

func newPlanCommand() *cobra.Command {
	var o planOptions
	cmd := &cobra.Command{
		Use:   "plan --procs N",
		Short: "Show the shared memory that a group's ranks take on one host",
		Long: `Show, item by item, the size of the one segment that the ranks of a group share
on a host. Joining allocates exactly this much, and traffic never adds to it.

The size follows from the number of ranks on the host, the eager limit and the
maximum fragment size. The last two come from VERBLINE_EAGER_LIMIT and
VERBLINE_MAX_FRAG_SIZE unless the flags give them.`,
		Example: `  verbline plan --procs 64
  verbline plan --procs 256 --max-frag-size 16k --json`,
		Args: cobra.NoArgs,
		RunE: o.run,
	}
	flags := cmd.Flags()
	flags.IntVarP(&o.procs, "procs", "n", 0, "plan for `N` ranks on the host")
	flags.Var(&o.eager, "eager-limit", "largest message that is sent in one piece")
	flags.Var(&o.frag, "max-frag-size", "size of the pieces of a larger message")
	o.json = jsonFlag(cmd)
	return cmd
}

func (o *planOptions) run(cmd *cobra.Command, _ []string) error {
	given := cmd.Flags().Changed
	switch {
	case !given("procs"):
		return usagef("give the number of ranks on the host with --procs")
	case given("eager-limit") && o.eager == 0, given("max-frag-size") && o.frag == 0:
		return usagef("--eager-limit and --max-frag-size cannot be 0")
	}
	node, err := verbline.Open(verbline.Config{EagerLimit: int(o.eager), MaxFragSize: int(o.frag)})
	if err != nil && (o.eager != 0 || o.frag != 0) {
		return usagef("%s", planFlagNames.Replace(err.Error()))
	} else if err != nil {
		return err
	}
	defer node.Close()
	plan, err := mesh.NewPlan(o.procs, node.Config().EagerLimit, node.Config().MaxFragSize)
	if err != nil {
		return usagef("%v", err)
	}
	report := planReport{
		Procs: plan.Procs, EagerLimit: plan.EagerLimit, MaxFragSize: plan.MaxFragSize,
		TotalBytes: plan.Total(), BytesPerProcess: plan.Total() / int64(plan.Procs),
	}
	for _, item := range plan.Items() {
		report.Items = append(report.Items, planItem{item.Name, item.Count, item.Size, item.Bytes()})
	}
	if *o.json {
		return writeJSON(cmd.OutOrStdout(), report)
	}
	return report.write(cmd.OutOrStdout())
}

var planFlagNames = strings.NewReplacer("verbline: ", "", "Config.EagerLimit", "--eager-limit", "Config.MaxFragSize", "--max-frag-size")

func (r planReport) write(w io.Writer) error {
	t := newTable("ITEM", ">COUNT", ">EACH", ">BYTES", ">SIZE")
	number := func(n int64) string { return strconv.FormatInt(n, 10) }
	for _, item := range r.Items {
		if item.Bytes > 0 {
			t.add(item.Name, number(item.Count), number(item.Size), number(item.Bytes), units.Bytes(item.Bytes))
		}
	}
	t.add("total", "", "", number(r.TotalBytes), units.Bytes(r.TotalBytes))
	if err := t.write(w); err != nil {
		return err
	}
	_, err := fmt.Fprintf(w, "\n%s a process, with an eager limit of %s and fragments of up to %s.\n",
		units.Bytes(r.BytesPerProcess), units.Bytes(int64(r.EagerLimit)), units.Bytes(int64(r.MaxFragSize)))
	return err
}
