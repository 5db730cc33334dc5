package channel

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
)

// Attach gives access to the region or the lease that handle names.
func (c *Channel) Attach(ctx context.Context, handle []byte) (remote.Part, error) {
	if lease.IsHandle(handle) {
		return c.mux.attachLease(ctx, handle)
	}
	token, err := region.ParseHandle(handle)
	if err != nil {
		return remote.Part{}, err
	}
	r, err := c.mux.pipeline.Attach(ctx, c.mux, token, 0)
	if err != nil {
		return remote.Part{}, err
	}
	return r.Whole(), nil
}

// Submit implements remote.Submitter. It queues a request to the region's owner.
func (m *mux) Submit(op *remote.Op) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.failure(); err != nil {
		return err
	}
	m.requests = append(m.requests, op)
	m.work.Notify()
	return nil
}

// appendRequest encodes the oldest request. Only then can a reply complete its
// Op, so even a false reply cannot free memory that the writer is reading.
func (m *mux) appendRequest(b []byte, op *remote.Op) []byte {
	f := frame{kind: frameAccess, code: uint8(op.Verb), tag: uint16(op.Tag)}
	grant := op.Grant
	if op.Lease != 0 {
		grant = uint64(op.Lease) | leaseBit
	}
	switch {
	case op.Verb == 0 && op.Lease != 0:
		b = appendFrame(b, frame{kind: frameAttachLease, tag: f.tag}, uint64(op.Lease))
	case op.Verb == 0:
		f.kind, f.size = frameAttach, len(op.Token)
		b = append(f.append(b), op.Token[:]...)
	case op.Verb == link.Read:
		b = appendFrame(b, f, grant, op.RemoteOffset, uint64(op.Length), 0)
	case op.Verb == link.Write:
		f.size = len(op.Bounce)
		b = append(appendFrame(b, f, grant, op.RemoteOffset, 0, 0), op.Bounce...)
	default:
		b = appendFrame(b, f, grant, op.RemoteOffset, op.Operand, op.Swap)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.requests = slices.Delete(m.requests, 0, 1)
	m.awaited[op.Tag] = op
	return b
}

// answered passes the Op that f answers to fill, and completes it with fill's
// outcome. If fill fails the whole mux, the Op is left for finish.
func (m *mux) answered(f frame, fill func(*remote.Op) (outcome, fatal error)) error {
	m.mu.Lock()
	var op *remote.Op
	if f.tag < remote.Depth {
		op = m.awaited[f.tag]
	}
	m.mu.Unlock()
	if op == nil {
		return protocolError("it answers request %d, which was not made", f.tag)
	}
	outcome, fatal := fill(op)
	if fatal != nil {
		return fatal
	}
	m.mu.Lock()
	m.awaited[f.tag] = nil
	m.mu.Unlock()
	op.Complete(outcome)
	return nil
}

func (m *mux) receiveDone(r io.Reader, f frame) error {
	return m.answered(f, func(op *remote.Op) (_, fatal error) {
		result := op.Bounce
		if op.Verb == link.Write {
			result = nil
		}
		if op.Verb == 0 || f.size != len(result) {
			return nil, protocolError("it answers verb %d with %d bytes", op.Verb, f.size)
		}
		_, fatal = io.ReadFull(r, result)
		return nil, fatal
	})
}

func (m *mux) receiveFailed(f frame, text []byte) error {
	return m.answered(f, func(*remote.Op) (outcome, _ error) { return parseFailure(f.code, text), nil })
}

// receiveGranted makes the Remote here, on the reader, so that it is known by
// the time a notice of revocation is read.
func (m *mux) receiveGranted(f frame, body []byte) error {
	return m.answered(f, func(op *remote.Op) (outcome, fatal error) {
		grant := remote.Grant{ID: word(body, 0), Size: int64(word(body, 1)), Rights: region.Rights(f.code & rightsMask)}
		o := offer{way: f.code &^ rightsMask, key: link.Key{Addr: word(body, 2), RKey: uint32(word(body, 3))}}
		var accessor remote.Accessor
		err := errBadOffer
		if op.Verb == 0 && grant.Size > 0 && grant.Rights.Check() == nil && o.key.Addr <= math.MaxUint64-uint64(grant.Size) {
			accessor, err = m.carrier.accept(m, grant, o)
		}
		if errors.Is(err, errBadOffer) {
			return nil, protocolError("it grants %d bytes with code %#x", grant.Size, f.code)
		}
		switch {
		case err != nil:
		case op.Lease == 0:
			op.Result = m.adopt(grant, accessor)
		default:
			if fatal = m.openGate(); fatal == nil {
				m.acceptBase(grant, o, accessor)
			}
		}
		return err, fatal
	})
}

// adopt returns a Remote that ends with the mux, or with its grant.
func (m *mux) adopt(grant remote.Grant, accessor remote.Accessor) *remote.Remote {
	r := remote.New(grant, accessor, m.regions, m.forget)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.remotes[r] = struct{}{}
	return r
}

func (m *mux) forget(r *remote.Remote) {
	m.leases.forget(r)
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.remotes, r)
}

func (m *mux) receiveRevoked(grant uint64) {
	var ended []*remote.Remote
	m.mu.Lock()
	for r := range m.remotes {
		if r.ID == grant {
			ended = append(ended, r)
		}
	}
	m.mu.Unlock()
	for _, r := range ended {
		r.End(region.ErrRevoked)
	}
}
