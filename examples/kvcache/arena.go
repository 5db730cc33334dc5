package main

import (
	"cmp"
	"slices"
)

// An extent is a range of the arena.
type extent struct{ offset, size int64 }

// A freeList is the unused extents in order of offset, of which none touch.
type freeList []extent

// take cuts size bytes from the first extent that has them.
func (f *freeList) take(size int64) (extent, bool) {
	i := slices.IndexFunc(*f, func(e extent) bool { return e.size >= size })
	if i < 0 {
		return extent{}, false
	}
	e := (*f)[i]
	if (*f)[i] = (extent{e.offset + size, e.size - size}); e.size == size {
		*f = slices.Delete(*f, i, i+1)
	}
	return extent{e.offset, size}, true
}

// give returns an extent, and joins it to its neighbours.
func (f *freeList) give(e extent) {
	list := *f
	from, _ := slices.BinarySearchFunc(list, e, func(a, b extent) int { return cmp.Compare(a.offset, b.offset) })
	to := from
	if to < len(list) && e.offset+e.size == list[to].offset {
		e.size, to = e.size+list[to].size, to+1
	}
	if from > 0 && list[from-1].offset+list[from-1].size == e.offset {
		e, from = extent{list[from-1].offset, list[from-1].size + e.size}, from-1
	}
	*f = slices.Replace(list, from, to, e)
}
