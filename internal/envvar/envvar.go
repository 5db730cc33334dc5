// Package envvar lists the environment variables that Verbline reads.
package envvar

import (
	"slices"
	"strings"
)

const prefix = "VERBLINE_"

// Known returns the name of every variable. A test in the root package fails if
// the source reads one that is not here, or does not read one that is.
func Known() []string {
	return []string{
		"VERBLINE_ACK_TIMEOUT",
		"VERBLINE_CQ_SIZE",
		"VERBLINE_EAGER_LIMIT",
		"VERBLINE_FALLBACK_DELAY",
		"VERBLINE_GROUP_ADDR",
		"VERBLINE_GROUP_TOKEN",
		"VERBLINE_IWARP",
		"VERBLINE_LIMITS",
		"VERBLINE_LINGER",
		"VERBLINE_MAX_FRAG_SIZE",
		"VERBLINE_PATHS",
		"VERBLINE_PEER_TIMEOUT",
		"VERBLINE_RAILS",
		"VERBLINE_RESUME",
		"VERBLINE_RESUME_PORT",
		"VERBLINE_RETRY_COUNT",
		"VERBLINE_RNR_RETRY_COUNT",
		"VERBLINE_SHM_USERS",
		"VERBLINE_SOFT_ROCE",
		"VERBLINE_SPIN",
		"VERBLINE_TOS",
	}
}

// Settings returns the known variables in environ, as NAME=value. It leaves out
// the values that are secret.
func Settings(environ []string) []string {
	settings := []string{}
	for _, entry := range environ {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasSuffix(name, "_TOKEN") {
			entry = name + "=(hidden)"
		}
		if slices.Contains(Known(), name) {
			settings = append(settings, entry)
		}
	}
	slices.Sort(settings)
	return settings
}

// Unknown returns the names in environ that look like Verbline's, in any case, and
// that nothing reads. It passes over those of the project's own tests.
func Unknown(environ []string) (names []string) {
	for _, entry := range environ {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasPrefix(strings.ToUpper(name), prefix) && !strings.HasPrefix(name, prefix+"TEST_") && !slices.Contains(Known(), name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Nearest returns the known variable that an unknown one most likely stands for.
func Nearest(unknown string) string {
	typed := strings.TrimPrefix(strings.ToUpper(unknown), prefix)
	typed = typed[:min(len(typed), 64)]
	// Edits count against the longer name, or the shortest would be near to everything.
	unlikeness := func(known string) int {
		known = strings.TrimPrefix(known, prefix)
		if len(typed) >= 4 && strings.Contains(known, typed) {
			return len(known) // only words are missing
		}
		return 1000 * editDistance(typed, known) / max(len(typed), len(known))
	}
	return slices.MinFunc(Known(), func(a, b string) int { return unlikeness(a) - unlikeness(b) })
}

// editDistance counts the insertions, deletions and changes that turn a into b.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
