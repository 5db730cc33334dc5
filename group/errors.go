package group

import (
	"fmt"
	"strings"
)

// A RankError is the failure of a call that needed another rank.
type RankError struct {
	Rank int
	// Err matches syscall.EPIPE if the rank called Close, and
	// syscall.ECONNRESET if it ended without doing so. Otherwise it says why
	// the rank cannot be reached, or could not join.
	Err error
}

// Error names the rank and the cause.
func (e *RankError) Error() string { return fmt.Sprintf("rank %d: %v", e.Rank, e.Err) }

// Unwrap returns e.Err.
func (e *RankError) Unwrap() error { return e.Err }

// A MissingError is the failure of a Join that gave up waiting.
type MissingError struct {
	// Ranks lists, in order, the ranks that are known not to have come. The list can
	// be incomplete: a rank that cannot reach rank 0 lists only rank 0, and under PMI
	// a rank lists only those on its own host.
	Ranks []int
	// Err matches the context's error, or context.DeadlineExceeded if another
	// rank gave up first.
	Err error
}

// Error names the ranks, with runs of them as ranges.
func (e *MissingError) Error() string {
	var runs []string
	for i := 0; i < len(e.Ranks); i++ {
		first := e.Ranks[i]
		for i+1 < len(e.Ranks) && e.Ranks[i+1] == e.Ranks[i]+1 {
			i++
		}
		if e.Ranks[i] == first {
			runs = append(runs, fmt.Sprint(first))
		} else {
			runs = append(runs, fmt.Sprintf("%d-%d", first, e.Ranks[i]))
		}
	}
	noun := "ranks"
	if len(e.Ranks) == 1 {
		noun = "rank"
	}
	return fmt.Sprintf("%s %s never came: %v", noun, strings.Join(runs, ", "), e.Err)
}

// Unwrap returns e.Err.
func (e *MissingError) Unwrap() error { return e.Err }
