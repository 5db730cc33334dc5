package channel

import (
	"io"
	"math"
	"slices"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
)

// request queues a slot's request. Unless it fails, the slot is completed.
func (w *wire) request(s *slot) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err != nil {
		return w.err
	}
	w.requests = append(w.requests, s)
	w.work.Notify()
	return nil
}

// appendRequest encodes the oldest request. Only then can a reply complete its
// slot, so even a false one cannot free memory that the writer is reading.
func (w *wire) appendRequest(b []byte, s *slot) []byte {
	f, op := frame{kind: frameAccess, code: uint8(s.op.Verb), tag: uint16(s.index)}, &s.op
	switch op.Verb {
	case 0:
		f.kind, f.size = frameAttach, len(s.token)
		b = append(f.append(b), s.token[:]...)
	case link.Read:
		b = appendFrame(b, f, s.grant, op.RemoteOffset, uint64(op.Length), 0)
	case link.Write:
		f.size = len(s.bounce)
		b = append(appendFrame(b, f, s.grant, op.RemoteOffset, 0, 0), s.bounce...)
	default:
		b = appendFrame(b, f, s.grant, op.RemoteOffset, op.Operand, op.Swap)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.requests = slices.Delete(w.requests, 0, 1)
	w.awaited[s.index] = s
	return b
}

// answered passes the slot that f answers to fill, and completes it with fill's
// outcome. If fill fails the wire, the slot is left for finish.
func (w *wire) answered(f frame, fill func(*slot) (outcome, fatal error)) error {
	w.mu.Lock()
	var s *slot
	if f.tag < slotCount {
		s = w.awaited[f.tag]
	}
	w.mu.Unlock()
	if s == nil {
		return protocolError("it answers request %d, which was not made", f.tag)
	}
	outcome, fatal := fill(s)
	if fatal != nil {
		return fatal
	}
	w.mu.Lock()
	w.awaited[f.tag] = nil
	w.mu.Unlock()
	s.complete(outcome)
	return nil
}

func (w *wire) receiveDone(r io.Reader, f frame) error {
	return w.answered(f, func(s *slot) (_, fatal error) {
		result := s.bounce
		if s.op.Verb == link.Write {
			result = nil
		}
		if s.op.Verb == 0 || f.size != len(result) {
			return nil, protocolError("it answers verb %d with %d bytes", s.op.Verb, f.size)
		}
		_, fatal = io.ReadFull(r, result)
		return nil, fatal
	})
}

func (w *wire) receiveFailed(f frame, text []byte) error {
	return w.answered(f, func(*slot) (outcome, _ error) { return parseFailure(f.code, text), nil })
}

// receiveGranted makes the Remote here, on the reader, so that it is known by
// the time a notice of revocation is read.
func (w *wire) receiveGranted(f frame, body []byte) error {
	return w.answered(f, func(s *slot) (outcome, fatal error) {
		r := &Remote{
			wire: w, grant: word(body, 0), size: int64(word(body, 1)), rights: region.Rights(f.code & rightsMask),
			key: link.Key{Addr: word(body, 2), RKey: uint32(word(body, 3))}, atomics: true,
		}
		files, canMap := w.carrier.(fileCarrier)
		if s.op.Verb != 0 || r.size <= 0 || r.rights.Check() != nil || r.key.Addr > math.MaxUint64-uint64(r.size) ||
			(f.code&wayKey != 0) != (w.fabric != nil) || f.code&wayFiles != 0 && !canMap {
			return nil, protocolError("it grants %d bytes with code %#x", r.size, f.code)
		}
		if w.fabric != nil {
			r.atomics = f.code&hasAtomics != 0 && w.fabric.Domain().Atomics()
		}
		if f.code&wayFiles != 0 {
			if r.view, outcome = openView(files, r); outcome != nil {
				return outcome, nil
			}
		}
		w.mu.Lock()
		w.remotes[r] = struct{}{}
		w.mu.Unlock()
		s.remote = r
		return nil, nil
	})
}

func openView(c fileCarrier, r *Remote) (*region.View, error) {
	files, err := c.takeFiles()
	if err != nil {
		return nil, err
	}
	defer files.Close()
	return region.OpenView(files, r.size, r.rights)
}

func (w *wire) receiveRevoked(grant uint64) {
	var ended []*Remote
	w.mu.Lock()
	for r := range w.remotes {
		if r.grant == grant {
			ended = append(ended, r)
		}
	}
	w.mu.Unlock()
	for _, r := range ended {
		r.end(region.ErrRevoked)
	}
}
