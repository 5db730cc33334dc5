package verbline_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/envvar"
)

// The doctor warns of any variable that envvar does not list.
func TestEveryVariableIsListed(t *testing.T) {
	literal, read := regexp.MustCompile(`"(VERBLINE_[A-Z0-9_]+)"`), map[string]string{}
	err := filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && slices.Contains([]string{".git", "integration", "examples", "testkit", "envvar"}, entry.Name()):
			return filepath.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		source, err := os.ReadFile(path)
		for _, match := range literal.FindAllSubmatch(source, -1) {
			read[string(match[1])] = path
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range envvar.Known() {
		if read[name] == "" {
			t.Errorf("internal/envvar lists %s, which nothing reads", name)
		}
		delete(read, name)
	}
	for name, path := range read {
		t.Errorf("%s reads %s: add it to the list in internal/envvar", path, name)
	}
}
