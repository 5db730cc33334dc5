package verbline_test

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// docPrelude declares what the manual's snippets take for granted.
const docPrelude = `package docs
import (
	"context"; "errors"; "fmt"; "log"; "net"; "net/http"
	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
	"github.com/verbline/verbline/group"
	"github.com/verbline/verbline/quota"
)
var (
	ctx context.Context; err error; conn net.Conn; handler http.Handler; address string
	node *verbline.Node; ch *verbline.Channel; arena *verbline.Region
	p, buf, key, request, reply []byte; offset, size int64
	client *call.Client; leases []verbline.Lease
)
`

func manual(t *testing.T) map[string]string {
	t.Helper()
	pages := map[string]string{}
	for _, pattern := range []string{"*.md", "docs/*.md", "docs/*/*.md"} {
		names, _ := filepath.Glob(pattern)
		if len(names) == 0 {
			t.Fatalf("no page is %s", pattern)
		}
		for _, name := range names {
			text, err := os.ReadFile(name)
			if err != nil {
				t.Fatal(err)
			}
			pages[name] = strings.ReplaceAll(string(text), "\r\n", "\n")
		}
	}
	return pages
}

func TestCodeInTheDocsCompiles(t *testing.T) {
	exports, err := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}}={{.Export}}", ".", "./call", "./group", "net/http").Output()
	if err != nil {
		t.Fatal(err)
	}
	files := token.NewFileSet()
	packages := importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) {
		_, rest, _ := strings.Cut("\n"+string(exports), "\n"+path+"=")
		name, _, _ := strings.Cut(rest, "\n")
		return os.Open(name)
	})
	check := func(name, snippet string) (problems []error) {
		file, err := parser.ParseFile(files, name, fmt.Sprintf("%sfunc _() error {\n%s\nreturn nil\n}", docPrelude, snippet), 0)
		if err != nil {
			return []error{err}
		}
		config := types.Config{Importer: packages, Error: func(err error) {
			if !strings.Contains(err.Error(), " not used") { // a snippet stops before it uses its results
				problems = append(problems, err)
			}
		}}
		_, _ = config.Check("docs", files, []*ast.File{file}, nil)
		return problems
	}
	if len(check("wrong", `verbline.Dial("tcp")`)) == 0 {
		t.Fatal("the check passes a wrong call")
	}
	snippets := 0
	for name, text := range manual(t) {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			snippets++
			for _, problem := range check(name, block[1]) {
				t.Errorf("%v in\n%s", problem, block[1])
			}
		}
	}
	if snippets == 0 {
		t.Error("found no code")
	}
}

// anchors returns the fragments that GitHub gives to the headings of a page.
func anchors(text string) (all []string) {
	text = regexp.MustCompile("(?s)```.*?```").ReplaceAllString(text, "")
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(text, -1) {
		kept := regexp.MustCompile(`[^\pL\pN _-]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		all = append(all, strings.ReplaceAll(kept, " ", "-"))
	}
	return all
}

func TestLinksInTheDocsLeadSomewhere(t *testing.T) {
	pages := manual(t)
	for name, text := range pages {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(text, -1) {
			target, anchor := name, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(name), link[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", name, err)
			} else if anchor != "" && !slices.Contains(anchors(pages[target]), anchor) {
				t.Errorf("%s: %s has no heading for #%s", name, target, anchor)
			}
		}
	}
}
