//go:build linux

package compat

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/testkit/child"
)

// testSurface checks that whatever a program or a script could use in the
// release is still there.
func testSurface(t *testing.T, release, current tree) {
	t.Run("api", func(t *testing.T) {
		apidiff := strings.TrimSpace(current.run(t, filepath.Join(current.dir, ".ci", "tool"), "apidiff"))
		api := filepath.Join(t.TempDir(), "api")
		release.run(t, apidiff, "-m", "-w", api, module)
		if changes := current.run(t, apidiff, "-m", "-incompatible", api, module); changes != "" {
			t.Errorf("incompatible changes:\n%s", changes)
		}
	})

	old := parse(t, release)
	settings := slices.DeleteFunc(old.variables(), func(name string) bool { return !strings.HasPrefix(name, "VERBLINE_") })
	for name, list := range map[string]func(*testing.T, tree) []string{
		"flags":       func(t *testing.T, tr tree) []string { return flags(t, tr) },
		"variables":   func(t *testing.T, tr tree) []string { return parse(t, tr).variables() },
		"settings":    func(t *testing.T, tr tree) []string { return tr.ask(t, "settings", settings...) },
		"metrics":     func(t *testing.T, tr tree) []string { return tr.ask(t, "metrics") },
		"json output": printedJSON,
	} {
		t.Run(name, func(t *testing.T) {
			want, got := list(t, release), list(t, current)
			if len(want) == 0 {
				t.Fatal("found none in the release")
			}
			t.Logf("the release has %d", len(want))
			for _, item := range want {
				if !slices.Contains(got, item) {
					t.Errorf("gone or changed: %s", item)
				}
			}
		})
	}

	// This also covers the fields that are omitted when empty, or need an adapter.
	t.Run("json fields", func(t *testing.T) {
		want, got := old.jsonStructs(), parse(t, current).jsonStructs()
		if len(want) == 0 {
			t.Fatal("found none in the release")
		}
		for _, s := range want {
			if !slices.ContainsFunc(got, s.within) {
				t.Errorf("no struct has all the fields of the release's %s: %v", s.name, s.fields)
			}
		}
	})
}

// ask returns the lines that the peer program prints for a subcommand.
func (tr tree) ask(t *testing.T, what string, args ...string) []string {
	text := tr.run(t, tr.peer, append([]string{what}, args...)...)
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
}

var flagLine = regexp.MustCompile(`^ +(?:(-\w), )?(--[\w-]+)( \S)?`)

// flags lists a subcommand, its flags and all below it, as its help shows them.
func flags(t *testing.T, tr tree, subcommand ...string) []string {
	name := strings.Join(append([]string{"verbline"}, subcommand...), " ")
	found, section := []string{name}, ""
	for line := range strings.Lines(tr.run(t, tr.command, append(slices.Clone(subcommand), "--help")...)) {
		flag := flagLine.FindStringSubmatch(line)
		switch {
		case !strings.HasPrefix(line, " "):
			section = strings.TrimSpace(line)
		case strings.HasSuffix(section, "Commands:"):
			found = append(found, flags(t, tr, append(slices.Clone(subcommand), strings.Fields(line)[0])...)...)
		case strings.HasSuffix(section, "Flags:") && flag != nil:
			found = append(found, fmt.Sprintf("%s %s (takes a value: %t)", name, flag[2], flag[3] != ""))
			if flag[1] != "" {
				found = append(found, fmt.Sprintf("%s %s for %s", name, flag[1], flag[2]))
			}
		}
	}
	return found
}

// printedJSON lists the keys that the command prints, each with its type.
func printedJSON(t *testing.T, tr tree) (found []string) {
	for _, line := range []string{
		"plan --procs 4",
		"doctor",
		"limits --dry-run mlx5_0 hca_handle=2",
		"bench --path shm --api stream,message,remote --size 64 --rounds 1 --time 1ms",
		"bench --path shm --ranks 2 --size 64 --rounds 1 --time 1ms",
	} {
		cmd := child.Command(t, tr.command, append(strings.Fields(line), "--json")...)
		cmd.Env = append(cmd.Env, "VERBLINE_PATHS=shm,tcp")
		r := child.Run(t, cmd) // doctor's status depends on the machine
		var document any
		if err := json.Unmarshal([]byte(r.Stdout), &document); err != nil {
			t.Fatalf("%s of the %s: %v\n%s", line, tr.name, err, r.Stderr)
		}
		found = append(found, keys(line+": ", document)...)
	}
	slices.Sort(found)
	return slices.Compact(found)
}

func keys(path string, value any) []string {
	found := []string{fmt.Sprintf("%s is a %T", path, value)}
	switch value := value.(type) {
	case nil:
		return nil
	case []any:
		for _, element := range value {
			found = append(found, keys(path+"[]", element)...)
		}
	case map[string]any:
		for key, element := range value {
			found = append(found, keys(path+"."+key, element)...)
		}
	}
	return found
}
