package envvar

import (
	"slices"
	"testing"
)

func TestNearest(t *testing.T) {
	for typed, want := range map[string]string{
		"VERBLINE_PATH":     "VERBLINE_PATHS",
		"verbline_paths":    "VERBLINE_PATHS",
		"VERBLINE_PAHTS":    "VERBLINE_PATHS",
		"VERBLINE_SOFTROCE": "VERBLINE_SOFT_ROCE",
		"VERBLINE_EAGER":    "VERBLINE_EAGER_LIMIT",
		"VERBLINE_USERS":    "VERBLINE_SHM_USERS",
		"VERBLINE_TOKEN":    "VERBLINE_GROUP_TOKEN",
	} {
		if got := Nearest(typed); got != want {
			t.Errorf("nearest to %s is %s, want %s", typed, got, want)
		}
	}
}

func TestEnvironmentIsSorted(t *testing.T) {
	environ := []string{"HOME=/", "VERBLINE_TOS=106", "VERBLINE_TOKEN=secret", "VERBLINE_GROUP_TOKEN=secret", "Verbline_Tos=1", "VERBLINE_TEST_LONG=1"}
	if got := Unknown(environ); !slices.Equal(got, []string{"VERBLINE_TOKEN", "Verbline_Tos"}) {
		t.Errorf("unknown: %q", got)
	}
	if got := Settings(environ); !slices.Equal(got, []string{"VERBLINE_GROUP_TOKEN=(hidden)", "VERBLINE_TOS=106"}) {
		t.Errorf("settings: %q", got)
	}
}
