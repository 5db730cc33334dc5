//go:build linux

package shm

// A record of one byte takes 16, so the rings alone would hold few tiny writes.
// Once the reader is more than packAbove behind, the writer packs them: it
// publishes a record as open, and lengthens that record with the next commits.
// A reader that keeps up is never that far behind, and never meets an open record.
const packAbove = largeRing + largeRing/4

// An openRecord is the last record, while the writer may still lengthen it.
type openRecord struct {
	cursor     // at its header
	length int // of its payload; 0 if no record is open
}

// farBehind reports whether the reader is so far behind that writes are packed.
func (c *conn) farBehind() bool {
	s := &c.send
	return c.extended && s.position-s.freed > packAbove && c.loadConsumed() && s.position-s.freed > packAbove
}

// extension returns room for n more bytes in the open record, or nil.
func (s *sender) extension(n int) []byte {
	o := &s.open
	if o.length == 0 || n > s.piece-o.length {
		return nil
	}
	size := recordSize(o.length + n)
	if o.offset+size > len(o.ring) || size-recordSize(o.length) > s.free() {
		return nil
	}
	return o.ring[o.offset+headerSize+o.length:][:n:n]
}

// commitPacked adds n bytes to the open record, or opens one at the cursor.
func (c *conn) commitPacked(n int) {
	s, o := &c.send, &c.send.open
	if o.length == 0 {
		o.cursor = s.cursor
	}
	o.length += n
	s.sent.Add(n)
	s.cursor = o.cursor
	s.advance(recordSize(o.length))
	if s.publish(o.headerWord(), header(o.position, kindOpen, o.length)) {
		c.doorbell.notify(s.reader)
	}
}

// seal makes the open record, if there is one, an ordinary one. It comes before any other record.
func (c *conn) seal() {
	s, o := &c.send, &c.send.open
	if o.length == 0 {
		return
	}
	s.clearNextHeader()
	if s.publish(o.headerWord(), header(o.position, kindData, o.length)) {
		c.doorbell.notify(s.reader)
	}
	*o = openRecord{}
}
