package region

import (
	"errors"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// sourceCheckInterval is how often a mapped file is checked while peers hold keys to it.
const sourceCheckInterval = 200 * time.Millisecond

type registrationKey struct {
	domain link.Domain
	rights link.Rights
}

// register pins the region on a device, once for each set of rights, and again
// after its file has been rewritten.
func (r *Region) register(domain link.Domain, rights link.Rights) (link.Registration, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	forPeers := rights&link.PeerRead != 0
	if r.retired || r.revoked && forPeers {
		return nil, ErrRevoked
	}
	if err := r.refresh(); err != nil {
		return nil, err
	}
	key := registrationKey{domain, rights}
	registration, ok := r.registrations[key]
	if !ok {
		var err error
		if registration, err = r.pin(domain, rights); err != nil {
			return nil, err
		}
		r.registrations[key] = registration
	}
	if forPeers && r.mem.source != nil && r.sourceCheck == nil {
		r.sourceCheck = time.AfterFunc(sourceCheckInterval, r.checkSource)
	}
	return registration, nil
}

// pin makes a registration. Where the kernel will not pin a file, peers get a
// copy of it, and a local use gets ErrNotPinnable.
func (r *Region) pin(domain link.Domain, rights link.Rights) (link.Registration, error) {
	s := r.mem.source
	if s == nil {
		return domain.Register(r.mem.bytes, rights)
	}
	if err := s.prepare(); err != nil {
		return nil, err
	}
	if !s.unpinnable {
		registration, err := domain.Register(r.mem.bytes, rights)
		if r.mem.writable || !errors.Is(err, syscall.EFAULT) && !errors.Is(err, syscall.EOPNOTSUPP) {
			return registration, err
		}
		if s.changed() { // a file that has just shrunk gives EFAULT too
			return nil, errFault
		}
		s.unpinnable = true
	}
	if rights&link.PeerRead == 0 {
		return nil, ErrNotPinnable
	}
	snapshot, err := s.copyOf(r.mem.bytes)
	if err != nil {
		return nil, err
	}
	return domain.Register(snapshot, rights)
}

// refresh drops the registrations of a file that has changed under them, and ends
// the attachments that use them. The caller holds mu.
func (r *Region) refresh() error {
	if s := r.mem.source; s == nil || !s.changed() {
		return nil
	}
	r.endKeyedWatches()
	return errors.Join(r.deregister(func(link.Rights) bool { return true }), r.mem.source.reset())
}

// checkSource tells the holders of keys once the file has changed. It leaves the
// registrations to the next refresh, since a READ that is under way when its key
// is revoked costs the holder its connection.
func (r *Region) checkSource() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.revoked && r.mem.source.changed() {
		r.endKeyedWatches()
	}
	for w := range r.watches {
		if w.watcher.UsesKeys() {
			r.sourceCheck.Reset(sourceCheckInterval)
			return
		}
	}
	r.sourceCheck = nil
}

func (r *Region) endKeyedWatches() {
	for w := range r.watches {
		if w.watcher.UsesKeys() {
			w.watcher.Revoked(w.id)
			delete(r.watches, w)
		}
	}
}

func (r *Region) deregister(which func(link.Rights) bool) (err error) {
	for key, registration := range r.registrations {
		if which(key.rights) {
			err = errors.Join(err, registration.Close())
			delete(r.registrations, key)
		}
	}
	return err
}
