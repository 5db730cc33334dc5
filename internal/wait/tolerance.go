package wait

// A tolerance forgives an occasional slow yield, such as a page fault or a
// garbage collection causes. Each quick yield adds one to it, and each slow one
// takes slowYieldCost.
type tolerance int8

const (
	slowYieldCost = 8
	maxTolerance  = 2 * slowYieldCost
)

// exceeded records a yield, and reports whether it was slow and slow ones recur.
func (t *tolerance) exceeded(slow bool) bool {
	if !slow {
		*t = min(*t+1, maxTolerance)
		return false
	}
	forgiven := *t >= slowYieldCost
	*t = max(*t-slowYieldCost, 0)
	return !forgiven
}
