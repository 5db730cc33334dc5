package native

import "slices"

// A dialer's connections prefer its RDMA rails in turn. Each begins on the address
// that was dialed, and goes to its own rail as it would return there after a
// failure, so a short connection never moves. One that uses remote memory prefers
// its first rail, because atomics run only on the device that it began on.

// spread picks the rail that a new connection prefers.
func (r *Resumer) spread(rails []rail) int {
	n := len(rails)
	if rails[n-1].tcp {
		n--
	}
	if n == 1 {
		return 0
	}
	return int((r.spreads.Add(1) - 1) % uint32(n))
}

// ranking returns the indices of a dialer's rails, best first.
func (r *resumption) ranking() []int {
	order := []int{r.preferred}
	if r.usesMemory.Load() {
		order[0] = 0
	}
	for i := range r.rails {
		if i != order[0] {
			order = append(order, i)
		}
	}
	return order
}

// rank returns how many rails are better than rail i.
func (r *resumption) rank(i int) int {
	if i == 0 && r.preferred == 0 { // the usual case, which the clock asks about for every connection
		return 0
	}
	return slices.Index(r.ranking(), i)
}
