package report

import (
	"os"
	"regexp"
	"slices"
	"testing"
)

func TestListsAreComplete(t *testing.T) {
	source, err := os.ReadFile("report.go")
	if err != nil {
		t.Fatal(err)
	}
	constants := regexp.MustCompile(`(Reason|Kind) = "(\w+)"`).FindAllStringSubmatch(string(source), -1)
	for _, c := range constants {
		if c[1] == "Reason" && !slices.Contains(Reasons, Reason(c[2])) || c[1] == "Kind" && !slices.Contains(Kinds, Kind(c[2])) {
			t.Errorf("the list of each %s lacks %q", c[1], c[2])
		}
	}
	if len(constants) != len(Reasons)+len(Kinds) {
		t.Errorf("%d constants for %d entries", len(constants), len(Reasons)+len(Kinds))
	}
}
