//go:build linux

package guest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/guest/remote"
)

// A Command is something that a Host can start. Its methods return changed copies.
type Command struct {
	name string
	spec remote.Spec
}

// Exec is a program with its arguments.
func Exec(program string, args ...string) Command {
	args = append([]string{program}, args...)
	return Command{strings.Join(args, " "), remote.Spec{Args: args}}
}

// Script is a bash script that stops at the first failure.
func Script(script string) Command {
	return Command{script, remote.Spec{Args: []string{"bash", "-e", "-o", "pipefail", "-c", script}}}
}

// Role is [child.NewRole] for a process on either Host. A test declares its
// roles before it does anything else.
func Role(t *testing.T, name string, body func()) Command {
	t.Helper()
	role := child.NewRole(t, name, func([]string) { body() })
	return Command{"role " + name, remote.Spec{Args: role.Args, Env: []string{role.Env}}}
}

// Env adds variables, each as NAME=value.
func (c Command) Env(variables ...string) Command {
	c.spec.Env = slices.Concat(c.spec.Env, variables)
	return c
}

// Under runs the command through another that executes its arguments, such as unshare.
func (c Command) Under(wrapper ...string) Command {
	c.spec.Args = slices.Concat(wrapper, c.spec.Args)
	return c
}

// After runs a bash script in the command's own process first, so that the
// script can, for one, move $$ to a cgroup.
func (c Command) After(script string) Command {
	return c.Under("bash", "-e", "-c", script+"\nexec \"$@\"", "bash")
}

// Unprivileged runs the command as user nobody, who may pin memlock bytes.
// Call it before an After that needs root, since the last call runs first.
func (c Command) Unprivileged(memlock int) Command {
	c.spec.Dir = "/"
	return c.Under("prlimit", fmt.Sprintf("--memlock=%d", memlock),
		"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
}
