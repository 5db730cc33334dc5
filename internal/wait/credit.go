package wait

// credit tells a habit from an accident, such as a page fault or a collection.
// Each good turn earns one, and a bad turn costs badTurn.
type credit int8

const (
	badTurn   = 8
	maxCredit = 2 * badTurn
)

// overdrawn notes a turn, and reports whether it is a bad one that is not covered.
func (c *credit) overdrawn(bad bool) bool {
	if !bad {
		*c = min(*c+1, maxCredit)
		return false
	}
	covered := *c >= badTurn
	*c = max(*c-badTurn, 0)
	return !covered
}
