//go:build linux

package shm

import (
	"encoding/binary"

	"github.com/verbline/verbline/internal/sys"
)

// Put implements link.Link.
func (c *conn) Put(p []byte) bool {
	s := &c.send
	if len(p) == 0 || !c.fits(len(p)) {
		return false
	}
	s.fill(s.ring[s.offset+headerSize:], p)
	c.commit(len(p))
	return true
}

// PutPrefixed implements link.Link.
func (c *conn) PutPrefixed(prefix uint64, p []byte) bool {
	const prefixSize = 8
	s, n := &c.send, prefixSize+len(p)
	if !c.fits(n) {
		return false
	}
	// The prefix goes last: it is in the line that the reader keeps taking back.
	room := s.ring[s.offset+headerSize:]
	s.fill(room[prefixSize:], p)
	binary.LittleEndian.PutUint64(room, prefix)
	c.commit(n)
	return true
}

// Fill implements link.Link.
func (c *conn) Fill(room, p []byte) int {
	n := min(len(room), len(p))
	c.send.fill(room, p[:n])
	return n
}

func (s *sender) fill(room, p []byte) {
	if canBypassCache && len(p) >= bulkPiece {
		s.bulk.copy(room, p)
	} else {
		copy(room, p)
	}
}

// Get implements link.Link.
func (c *conn) Get(p []byte) bool {
	r := &c.recv
	start := r.offset + headerSize
	if len(p) == 0 || len(p) > len(r.ring)-start || r.headerWord().Load() != header(r.position, kindData, len(p)) ||
		len(r.unread) > 0 || r.unusual || c.down.Load() {
		return false
	}
	sys.RaceAcquire()
	copy(p, r.ring[start:])
	r.size = recordSize(len(p))
	r.read.Add(len(p))
	c.pass()
	return true
}
