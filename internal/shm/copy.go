//go:build linux

package shm

import (
	"encoding/binary"

	"github.com/verbline/verbline/internal/link"
)

// Put implements link.Copier.
func (c *conn) Put(p []byte) bool {
	s := &c.send
	if len(p) == 0 || !c.fits(len(p)) {
		return false
	}
	s.fill(s.ring[s.offset+headerSize:], p)
	c.commit(len(p))
	return true
}

// PutFrame implements link.Copier.
func (c *conn) PutFrame(kind byte, p []byte) bool {
	s, n := &c.send, link.FrameHeaderSize+len(p)
	if !c.fits(n) {
		return false
	}
	// The header goes last: it is in the line that the reader keeps taking back.
	room := s.ring[s.offset+headerSize:]
	s.fill(room[link.FrameHeaderSize:], p)
	binary.LittleEndian.PutUint64(room, link.FrameHeader(kind, len(p)))
	c.commit(n)
	return true
}

// Fill implements link.Copier.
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

// Get implements link.Copier.
func (c *conn) Get(p []byte) bool {
	r := &c.recv
	start := r.offset + headerSize
	if len(p) == 0 || len(p) > len(r.ring)-start || r.slot().Load() != header(r.position, kindData, len(p)) ||
		len(r.unread) > 0 || r.ended || c.down.Load() {
		return false
	}
	raceAcquire()
	copy(p, r.ring[start:])
	r.size = recordSize(len(p))
	c.pass()
	return true
}

// GetFrame implements link.Copier.
func (c *conn) GetFrame(kind byte, p []byte) (int, bool) {
	r := &c.recv
	word := r.slot().Load()
	room := r.ring[r.offset+headerSize:]
	n := uint64(uint32(word)) - link.FrameHeaderSize // huge for any other kind, or a shorter record
	if word>>32 != tag(r.position) || n > uint64(min(len(p), len(room)-link.FrameHeaderSize)) ||
		len(r.unread) > 0 || r.ended || c.down.Load() {
		return 0, false
	}
	raceAcquire()
	if binary.LittleEndian.Uint64(room) != link.FrameHeader(kind, int(n)) {
		return 0, false
	}
	copy(p[:n], room[link.FrameHeaderSize:])
	r.size = recordSize(link.FrameHeaderSize + int(n))
	c.pass()
	return int(n), true
}
