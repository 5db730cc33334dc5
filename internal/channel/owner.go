package channel

import (
	"io"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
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

func (m *mux) owe(r reply) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.owed) == remote.Depth {
		return protocolError("it has more than %d requests outstanding", remote.Depth)
	}
	m.owed = append(m.owed, r)
	m.work.Notify()
	return nil
}

// receiveAccess serves the frameAccess whose fixed part has been read.
func (m *mux) receiveAccess(r io.Reader, f frame, fixed []byte) error {
	access := region.Access{Verb: link.Verb(f.code), Offset: int64(word(fixed, 1)), Operand: word(fixed, 2), Swap: word(fixed, 3)}
	payload := f.size - fixedSize
	if access.Verb < link.Read || access.Verb > link.CompareSwap || payload > 0 && access.Verb != link.Write ||
		access.Verb == link.Read && access.Operand > remote.MaxBounced {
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
	m.mu.Lock()
	answer := reply{tag: f.tag, verb: access.Verb, grant: m.grants[word(fixed, 0)]}
	m.mu.Unlock()
	switch {
	case answer.grant == nil:
		answer.err = region.ErrRevoked
	case access.Verb == link.Read:
		answer.offset, answer.length = access.Offset, int(access.Operand)
	default:
		answer.old, answer.err = answer.grant.Do(access)
	}
	return m.owe(answer)
}

// answer adds the frame for r to the outbox.
func (b *outbox) answer(m *mux, r *reply) error {
	done := frame{kind: frameDone, tag: r.tag}
	switch {
	case r.err != nil:
	case r.verb == 0:
		return b.grant(m, r)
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
func (b *outbox) grant(m *mux, r *reply) error {
	grant, o, err := m.admit(r.token)
	if err != nil {
		b.out = appendFailure(b.out, r.tag, err)
		return nil
	}
	granted := frame{kind: frameGranted, code: uint8(grant.Rights) | o.way, tag: r.tag}
	b.out = appendFrame(b.out, granted, grant.ID, uint64(grant.Size()), o.key.Addr, uint64(o.key.RKey))
	return b.flush(m) // one Write carries the files of only one offer
}

// admit lets the peer use the grant that token names.
func (m *mux) admit(token region.Token) (*region.Grant, offer, error) {
	grant := m.regions.Find(token)
	if grant == nil {
		return nil, offer{}, region.ErrRevoked
	}
	m.mu.Lock()
	m.grants[grant.ID] = grant
	m.mu.Unlock()
	if err := grant.Watch(m); err != nil {
		m.Revoked(grant.ID)
		return nil, offer{}, err
	}
	o, err := m.carrier.offer(grant)
	return grant, o, err
}

// Revoked implements region.Watcher.
func (m *mux) Revoked(id uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.grants[id] != nil {
		delete(m.grants, id)
		m.revoked = append(m.revoked, id)
		m.work.Notify()
	}
}
