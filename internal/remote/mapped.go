package remote

import (
	"context"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/region"
)

// maxCopy bounds one copy, and so how long a cancelled call still takes.
const maxCopy = 16 << 20

// Mapped reaches a region of another process on this host through view, which it takes over.
func Mapped(view *region.View) Accessor { return mapped{view} }

type mapped struct{ view *region.View }

func (m mapped) start(_ context.Context, p piece) (int, *Op, error) {
	n := min(len(p.bytes), maxCopy)
	_, err := m.view.Do(&region.Access{Verb: p.verb, Offset: p.offset, Bytes: p.bytes[:n]})
	return n, nil, err
}

func (m mapped) atomic(_ context.Context, a region.Access, _ lease.Pass) (uint64, error) {
	return m.view.Do(&a)
}

func (mapped) uses() *Pipeline { return nil }

func (m mapped) close() { m.view.Close() }
