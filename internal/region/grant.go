package region

import (
	"os"

	"github.com/verbline/verbline/internal/link"
)

// A Grant is what one handle allows. The owner's side of a channel serves a
// peer through it.
type Grant struct {
	ID     uint64 // unique in the Registry, and no secret
	Rights Rights

	region *Region
	token  Token
}

// Size returns the region's size.
func (g *Grant) Size() int64 { return int64(len(g.region.mem.bytes)) }

// Watch has w told when the grant ends, unless it already has.
func (g *Grant) Watch(w Watcher) error {
	r := g.region
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.revoked {
		return ErrRevoked
	}
	r.watches[watch{w, g.ID}] = struct{}{}
	return nil
}

// Unwatch undoes Watch.
func (g *Grant) Unwatch(w Watcher) {
	r := g.region
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.watches, watch{w, g.ID})
}

// Refresh ends the uses of keys to a file that has been rewritten. Calling it
// before Watch keeps that end from also hitting the new use.
func (g *Grant) Refresh() error {
	g.region.mu.Lock()
	defer g.region.mu.Unlock()
	if g.region.revoked {
		return nil
	}
	return g.region.refresh()
}

// Key returns the key with which peers on a device use the grant.
func (g *Grant) Key(domain link.Domain) (link.Key, error) {
	rights := link.PeerRead
	if g.Rights == ReadWrite {
		rights |= link.PeerWrite
	}
	registration, err := g.region.register(domain, rights)
	if err != nil {
		return link.Key{}, err
	}
	return registration.Key(), nil
}

// Files are what a process on this host needs to map a region.
type Files struct {
	Data *os.File
	Flag *os.File // a page whose first word is set on revocation
}

// Close closes the files that are there.
func (f Files) Close() {
	_ = f.Data.Close()
	_ = f.Flag.Close()
}

// Share returns new descriptors with the grant's rights, which the caller
// closes. It returns false if the region can only be served by Do.
func (g *Grant) Share() (Files, bool) {
	r := g.region
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.revoked || r.mem.file == nil {
		return Files{}, false
	}
	if r.flag == nil {
		flag, err := allocate(flagSize, ReadOnly)
		if err != nil {
			return Files{}, false
		}
		r.flag = &flag
	}
	files := Files{Data: share(r.mem.file, g.Rights), Flag: share(r.flag.file, ReadOnly)}
	if files.Data == nil || files.Flag == nil {
		files.Close()
		return Files{}, false
	}
	return files, true
}

// Do checks and performs an access for a peer.
func (g *Grant) Do(a Access) (old uint64, _ error) {
	if err := a.Check(g.Size(), g.Rights); err != nil {
		return 0, err
	}
	r := g.region
	r.access.RLock()
	defer r.access.RUnlock()
	if r.revoked {
		return 0, ErrRevoked
	}
	return a.perform(r.mem.bytes)
}
