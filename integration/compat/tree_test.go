//go:build linux

// Package compat holds this tree to every release in releases.txt: programs
// written against a release keep working, and its processes keep talking to
// newer ones. Run it with make test-compat.
package compat

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/testkit/child"
)

const module = "github.com/verbline/verbline"

// A tree is one version of the source, and the programs built from it.
type tree struct {
	name          string
	dir           string
	command, peer string
}

func TestReleases(t *testing.T) {
	list, err := os.ReadFile("releases.txt")
	check(t, err)
	root, err := filepath.Abs("../..")
	check(t, err)
	current, releases := build(t, "tree", root), 0
	for line := range strings.Lines(string(list)) {
		commit := strings.TrimSpace(line)
		if commit == "" || strings.HasPrefix(commit, "#") {
			continue
		}
		releases++
		t.Run(commit[:7], func(t *testing.T) {
			release := build(t, "release", checkOut(t, root, commit))
			t.Run("surface", func(t *testing.T) { t.Parallel(); testSurface(t, release, current) })
			t.Run("wire", func(t *testing.T) { t.Parallel(); testWire(t, release, current) })
			if releases == 1 {
				t.Run("store", func(t *testing.T) { t.Parallel(); testStoreFallsBack(t, release, current) })
			}
		})
	}
	if releases == 0 {
		t.Fatal("releases.txt names no commit")
	}
}

// checkOut returns a folder with a commit's files. The folder is kept in the
// user's cache, because Go reuses what it has compiled only for the same path.
func checkOut(t *testing.T, repository, commit string) string {
	cache, err := os.UserCacheDir()
	check(t, err)
	dir := filepath.Join(cache, "verbline", "release-"+commit)
	if _, err := os.Stat(dir); err == nil {
		return dir
	}
	check(t, os.MkdirAll(filepath.Dir(dir), 0o755))
	partial, err := os.MkdirTemp(filepath.Dir(dir), "partial-") //nolint:usetesting // it is renamed into the cache beside it
	check(t, err)
	defer os.RemoveAll(partial)
	archive := filepath.Join(t.TempDir(), "release.tar")
	if r := child.Run(t, child.Command(t, "git", "-C", repository, "archive", "--output", archive, commit)); r.Status != 0 {
		t.Fatalf("cannot read commit %s; a shallow clone needs git fetch --unshallow: %s", commit, r.Stderr)
	}
	output(t, child.Command(t, "tar", "-xf", archive, "-C", partial))
	if err := os.Rename(partial, dir); !os.IsExist(err) { // another run may have been quicker
		check(t, err)
	}
	return dir
}

// build builds the command and the peer program against the module in dir.
func build(t *testing.T, name, dir string) tree {
	bin := t.TempDir()
	tr := tree{name, dir, filepath.Join(bin, "verbline"), filepath.Join(bin, name+"-peer")}
	here, err := os.Getwd()
	check(t, err)
	// Files that are named on the command line take their imports from the current module.
	sources, err := filepath.Glob(filepath.Join(here, "peer", "*.go"))
	check(t, err)
	if name != "tree" {
		sources = slices.DeleteFunc(sources, func(file string) bool { return strings.HasSuffix(file, "_tree.go") })
	}
	for binary, what := range map[string][]string{tr.command: {"./cmd/verbline"}, tr.peer: sources} {
		tr.run(t, "go", append([]string{"build", "-buildvcs=false", "-ldflags=-w", "-o", binary}, what...)...)
	}
	return tr
}

// run runs a program in the tree's folder, and returns its standard output.
func (tr tree) run(t *testing.T, name string, args ...string) string {
	t.Helper()
	cmd := child.Command(t, name, args...)
	cmd.Dir = tr.dir
	return output(t, cmd)
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	return child.Run(t, cmd).Expect(t, 0).Stdout
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
