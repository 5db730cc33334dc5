package loan

import "github.com/verbline/verbline/internal/link"

// Pooled reports whether the buffer belongs to a Pool, so that it can travel as
// a reference. The other methods in this file are only for such a buffer.
func (b *Buffer) Pooled() bool {
	_, pooled := b.home.(*segment)
	return pooled
}

// Write returns the operation that copies the buffer's first n bytes to the
// Mirror. It reports false if the Pool has left its device.
func (b *Buffer) Write(n int) (link.Operation, bool) {
	s := b.home.(*segment)
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	offset := uint64(headerSize + b.index*s.BufferSize)
	return link.Operation{
		Verb: link.Write, Local: s.registration, LocalOffset: offset, Remote: s.key, RemoteOffset: offset, Length: uint32(n),
	}, s.registration != nil
}

// HandOver gives the buffer to the receiver, in place of Free. The caller is
// about to send the result, and no longer touches the buffer.
func (b *Buffer) HandOver() Reference {
	s := b.home.(*segment)
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.sent |= 1 << b.index
	s.removeIfDone()
	return Reference(s.ID<<8 | b.index)
}
