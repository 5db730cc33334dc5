package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// commands lists the subcommands. Each does its work in RunE, reads and writes
// through the cobra.Command that it is given, and stops when that command's
// context ends.
func commands() []*cobra.Command {
	return []*cobra.Command{
		// Moving data.
		newBenchCommand(),
		newCatCommand(),

		// Diagnosis.
		newDoctorCommand(),
		newSSCommand(),
		newWatchCommand(),

		// Resource limits.
		newLimitsCommand(),

		// Groups of ranks.
		newPlanCommand(),
	}
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "verbline",
		Short: "Measure, exercise and diagnose shared memory, RDMA and TCP",
		Long: `Verbline moves bytes between processes on the fastest path that they share:
shared memory on one host, RDMA between hosts, TCP otherwise.

Settings come from VERBLINE_PATHS and the other VERBLINE_ variables, as they do
in any program that uses the library. The exit status is 0 for success, 1 for
failure and 2 for a wrong call.`,
		Example: `  verbline bench       # how fast is each path on this machine?
  verbline doctor      # which paths work here, and what would fix the rest?`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("verbline {{.Version}}\n")
	root.AddCommand(commands()...)
	offerNoFiles(root)
	return root
}

// offerNoFiles keeps shell completion from offering file names for the arguments
// and flags of cmd and its subcommands. Cobra has a setting for this only since 1.10.
func offerNoFiles(cmd *cobra.Command) {
	if cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		_ = cmd.RegisterFlagCompletionFunc(flag.Name, cobra.NoFileCompletions) // fails if the flag has completions of its own
	})
	for _, sub := range cmd.Commands() {
		offerNoFiles(sub)
	}
}

// version describes this binary from what the Go toolchain recorded in it.
func version() string {
	release, cgo := "(devel)", "without"
	if info, ok := debug.ReadBuildInfo(); ok {
		if info.Main.Version != "" {
			release = info.Main.Version
		}
		for _, setting := range info.Settings {
			if setting.Key == "CGO_ENABLED" && setting.Value == "1" {
				cgo = "with"
			}
		}
	}
	return fmt.Sprintf("%s %s %s/%s, %s cgo", release, runtime.Version(), runtime.GOOS, runtime.GOARCH, cgo)
}
