//go:build linux

package shm

import (
	"encoding/binary"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// Put implements link.Link.
func (c *conn) Put(f link.Framing, p []byte) bool {
	s, n := &c.send, f.Size()+len(p)
	if n == 0 || !c.fits(n) {
		return false
	}
	if room := s.ring[s.offset+headerSize:]; f == link.Unframed {
		s.fill(room, p)
	} else {
		// The prefix goes last: it is in the line that the reader keeps taking back.
		s.fill(room[f.Size():], p)
		binary.LittleEndian.PutUint64(room, f.Prefix(len(p)))
	}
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

// Get implements link.Link. It polls by itself for an answer that is near, because
// each call between the poll and the program adds some nanoseconds to a round trip.
func (c *conn) Get(f link.Framing, p []byte) (int, bool) {
	r := &c.recv
	if len(r.unread) > 0 || r.unusual || r.turnDue.Load() || c.down.Load() {
		return 0, false
	}
	headerWord := r.headerWord()
	word := headerWord.Load()
	if word>>32 != tag(r.position) {
		if !c.answerIsNear() || !wait.PollBriefly(headerWord, word) {
			return 0, false
		}
		word, r.sentAtWait = headerWord.Load(), c.send.sent.Load()
	}
	// Keep this branch. The CPU predicts that the length is the same as last time, and so can
	// fetch the next record before this header has arrived. Any other tag or kind makes the length huge.
	if length := word ^ header(r.position, kindData, 0); length != r.lastLength {
		r.lastLength = length
	}
	record, length := r.ring[r.offset+headerSize:], r.lastLength
	if length == 0 || length > uint64(len(record)) {
		return 0, false
	}
	sys.RaceAcquire()
	n := int(length) - f.Size()
	if n < 0 || n > len(p) || f != link.Unframed && binary.LittleEndian.Uint64(record) != f.Prefix(n) {
		return 0, false
	}
	copy(p[:n], record[f.Size():])
	r.size = recordSize(int(length))
	r.read.Add(int(length))
	if r.advance(r.size); r.position >= r.reportAt {
		c.report()
	}
	return n, true
}
