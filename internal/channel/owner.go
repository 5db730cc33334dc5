package channel

import (
	"io"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
)

// A reply is what the owner of a region owes to one request.
type reply struct {
	tag    uint16
	verb   link.Verb    // 0 for an attachment
	token  region.Token // of an attachment
	grant  *region.Grant
	offset int64 // of a read, which is done as the reply is written
	length int
	old    uint64
	err    error
}

func (w *wire) owe(r reply) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.owed) == slotCount {
		return protocolError("it has more than %d requests outstanding", slotCount)
	}
	w.owed = append(w.owed, r)
	w.work.Notify()
	return nil
}

// receiveAccess serves the frameAccess whose fixed part has been read.
func (w *wire) receiveAccess(r io.Reader, f frame, fixed []byte) error {
	access := region.Access{Verb: link.Verb(f.code), Offset: int64(word(fixed, 1)), Operand: word(fixed, 2), Swap: word(fixed, 3)}
	payload := f.size - fixedSize
	if access.Verb < link.Read || access.Verb > link.CompareSwap || payload > 0 && access.Verb != link.Write ||
		access.Verb == link.Read && access.Operand > maxAccess {
		return protocolError("an access has verb %d, operand %d and %d bytes", f.code, access.Operand, payload)
	}
	if payload > 0 {
		// Read straight into the region, a write that stalls would hold up Revoke.
		buffer := getChunk()
		defer buffer.recycle()
		access.Bytes = buffer.bytes[:payload]
		if _, err := io.ReadFull(r, access.Bytes); err != nil {
			return err
		}
	}
	w.mu.Lock()
	answer := reply{tag: f.tag, verb: access.Verb, grant: w.grants[word(fixed, 0)]}
	w.mu.Unlock()
	switch {
	case answer.grant == nil:
		answer.err = region.ErrRevoked
	case access.Verb == link.Read:
		answer.offset, answer.length = access.Offset, int(access.Operand)
	default:
		answer.old, answer.err = answer.grant.Do(access)
	}
	return w.owe(answer)
}

// answer adds the frame for r to the batch.
func (b *batch) answer(w *wire, r *reply) error {
	done := frame{kind: frameDone, tag: r.tag}
	switch {
	case r.err != nil:
	case r.verb == 0:
		return b.grant(w, r)
	case r.verb == link.Write:
		b.out = appendFrame(b.out, done)
	case r.verb == link.Read:
		done.size = r.length
		out := done.append(b.out)
		end := len(out) + r.length
		if _, r.err = r.grant.Do(region.Access{Verb: link.Read, Offset: r.offset, Bytes: out[len(out):end]}); r.err == nil {
			b.out = out[:end]
		}
	default:
		b.out = appendFrame(b.out, done, r.old)
	}
	if r.err != nil {
		b.out = appendFailure(b.out, r.tag, r.err)
	}
	return nil
}

// grant answers a frameAttach. It runs on the writer, so that a notice of
// revocation cannot overtake the answer.
func (b *batch) grant(w *wire, r *reply) error {
	grant, key, err := w.admit(r.token)
	if err != nil {
		b.out = appendFailure(b.out, r.tag, err)
		return nil
	}
	granted := frame{kind: frameGranted, code: uint8(grant.Rights), tag: r.tag}
	if w.fabric != nil {
		granted.code |= wayKey
		if w.fabric.Domain().Atomics() {
			granted.code |= hasAtomics
		}
	}
	words := []uint64{grant.ID, uint64(grant.Size()), key.Addr, uint64(key.RKey)}
	if c, ok := w.carrier.(fileCarrier); ok {
		if files, ok := grant.Share(); ok {
			defer files.Close()
			if err := b.flush(w); err != nil {
				return err
			}
			granted.code |= wayFiles
			return c.writeFiles(appendFrame(b.out, granted, words...), files)
		}
	}
	b.out = appendFrame(b.out, granted, words...)
	return nil
}

// admit lets the peer use the grant that token names.
func (w *wire) admit(token region.Token) (grant *region.Grant, key link.Key, err error) {
	if grant = w.regions.Find(token); grant == nil {
		return nil, key, region.ErrRevoked
	}
	if w.fabric != nil {
		if key, err = grant.Key(w.fabric.Domain()); err != nil {
			return nil, key, err
		}
	}
	w.mu.Lock()
	w.grants[grant.ID] = grant
	w.mu.Unlock()
	if err = grant.Watch(w); err != nil {
		w.Revoked(grant.ID)
	}
	return grant, key, err
}

// Revoked implements region.Watcher.
func (w *wire) Revoked(id uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.grants[id] != nil {
		delete(w.grants, id)
		w.revoked = append(w.revoked, id)
		w.work.Notify()
	}
}
