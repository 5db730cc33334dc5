package channel

import (
	"io"
	"slices"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
)

// A reply is what the owner of a region owes to one request.
type reply struct {
	tag    uint16
	verb   link.Verb    // 0 for an attachment
	token  region.Token // of an attachment
	lease  lease.ID     // of an attachment, in place of the token
	target target
	offset int64 // of a read, which is done as the reply is written
	length int
	old    uint64
	err    error
}

// An admission is a grant that the peer has attached.
type admission struct {
	*region.Grant
	whole bool // the peer has shown its handle, and not only a lease on a part
}

// A target is what an access names: a grant, a lease, or nothing that exists.
type target struct {
	grant *region.Grant
	table *lease.Table
	lease lease.ID
}

func (m *mux) findTarget(name uint64) target {
	if name&leaseBit != 0 {
		return target{table: m.leases.owned(), lease: lease.ID(name &^ leaseBit)}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if admitted := m.grants[name]; admitted.whole {
		return target{grant: admitted.Grant}
	}
	return target{}
}

func (t target) do(a region.Access) (old uint64, _ error) {
	switch {
	case t.grant != nil:
		return t.grant.Do(a)
	case t.table != nil:
		return t.table.Do(t.lease, a)
	}
	return 0, region.ErrRevoked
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
	answer := reply{tag: f.tag, verb: access.Verb, target: m.findTarget(word(fixed, 0))}
	if access.Verb == link.Read {
		answer.offset, answer.length = access.Offset, int(access.Operand)
	} else {
		answer.old, answer.err = answer.target.do(access)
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
		if _, r.err = r.target.do(region.Access{Verb: link.Read, Offset: r.offset, Bytes: out[len(out):end]}); r.err == nil {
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

// grant answers a frameAttach or a frameAttachLease. It runs on the writer, so
// that a notice of revocation cannot overtake the answer.
func (b *outbox) grant(m *mux, r *reply) error {
	var grant *region.Grant
	var err error
	if r.lease == 0 {
		grant = m.regions.Find(r.token)
	} else if grant, err = b.admitLease(m, r.lease); err != nil {
		return err
	}
	var o offer
	if err = b.endOutdated(m, grant); err == nil {
		o, err = m.admit(grant, r.lease == 0)
	}
	if err != nil {
		b.out = appendFailure(b.out, r.tag, err)
		return nil
	}
	granted := frame{kind: frameGranted, code: uint8(grant.Rights) | o.way, tag: r.tag}
	b.out = appendFrame(b.out, granted, grant.ID, uint64(grant.Size()), o.key.Addr, uint64(o.key.RKey))
	return b.flush(m) // one Write carries the files of only one offer
}

// endOutdated ends the peer's attachments to a file that has been rewritten. The
// notice goes out ahead of the new attachment, which has the same grant's ID.
func (b *outbox) endOutdated(m *mux, grant *region.Grant) error {
	if grant == nil || !m.UsesKeys() {
		return nil
	}
	err := grant.Refresh()
	m.mu.Lock()
	defer m.mu.Unlock()
	if i := slices.IndexFunc(m.notices, func(n notice) bool { return n.kind == frameRevoked && n.words[0] == grant.ID }); i >= 0 {
		m.notices = slices.Delete(m.notices, i, i+1)
		b.out = appendFrame(b.out, frame{kind: frameRevoked}, grant.ID)
	}
	return err
}

// admit lets the peer use a grant, which may be nil: the whole of it, or its leases.
func (m *mux) admit(grant *region.Grant, whole bool) (offer, error) {
	if grant == nil {
		return offer{}, region.ErrRevoked
	}
	m.mu.Lock()
	m.grants[grant.ID] = admission{grant, whole || m.grants[grant.ID].whole}
	m.mu.Unlock()
	if err := grant.Watch(m); err != nil {
		m.Revoked(grant.ID)
		return offer{}, err
	}
	return m.carrier.offer(grant)
}

// UsesKeys implements region.Watcher.
func (m *mux) UsesKeys() bool { return m.fabric != nil }

// Revoked implements region.Watcher.
func (m *mux) Revoked(id uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.grants[id].Grant != nil {
		delete(m.grants, id)
		m.postLocked(notice{kind: frameRevoked, words: words{id}})
	}
}
