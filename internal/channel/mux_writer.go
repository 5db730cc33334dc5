package channel

import (
	"errors"
	"net"
	"time"

	"github.com/verbline/verbline/internal/remote"
)

func (m *mux) runWriter() {
	err := m.write()
	switch {
	case errors.Is(err, errSaidGoodbye):
		m.stop(net.ErrClosed)
		return
	case err == nil, m.fabric != nil: // the reader meets a fabric's failure too
		return
	}
	err = carrierError(err)
	if m.framed != nil && !errors.Is(err, errSaidClose) {
		m.framed.fail(err, nil)
	}
	// What the peer sent before it went is still to be read.
	timer := time.NewTimer(m.linger)
	defer timer.Stop()
	if errors.Is(err, errSaidClose) {
		timer.Stop() // Close keeps the time
	}
	select {
	case <-m.stopping:
	case <-timer.C:
		m.stop(err)
	}
}

func (m *mux) write() error {
	var control outbox
	scratch := make([]byte, 0, 3*frameHeaderSize)
	for more := false; ; {
		if !more {
			select {
			case <-m.work:
			case <-m.stopping:
				return nil
			}
		}
		// A message must not overtake a request that was made before it.
		var data []byte
		if m.framed != nil {
			data = m.framed.pending()
		}
		err := control.write(m)
		if err == nil && m.framed != nil {
			more, err = m.framed.flush(m.carrier, data, scratch)
		}
		if err != nil {
			return err
		}
	}
}

// An outbox is the frames that the writer has taken from the mux, other than the
// message stream's.
type outbox struct {
	requests []*remote.Op
	replies  []reply
	notices  []notice
	out      []byte // frames not yet written
}

// write sends all that is queued, in few writes.
func (b *outbox) write(m *mux) error {
	m.mu.Lock()
	b.requests = append(b.requests[:0], m.requests...)
	b.replies, m.owed = m.owed, b.replies[:0]
	b.notices, m.notices = m.notices, b.notices[:0]
	m.mu.Unlock()
	if len(b.requests)+len(b.replies)+len(b.notices) == 0 {
		return nil
	}
	buffer := getChunk()
	defer func() {
		for _, n := range b.notices {
			closeFiles(n.files) // which a failure has left unsent
		}
		b.out = nil
		buffer.recycle()
	}()
	b.out = buffer.bytes[:0]
	for i := range b.notices {
		if err := b.announce(m, &b.notices[i]); err != nil {
			return err
		}
	}
	for _, s := range b.requests {
		b.out = m.appendRequest(b.out, s)
		if err := b.makeRoom(m); err != nil {
			return err
		}
	}
	for i := range b.replies {
		if err := b.answer(m, &b.replies[i]); err != nil {
			return err
		}
		if err := b.makeRoom(m); err != nil {
			return err
		}
	}
	return b.flush(m)
}

// makeRoom sees to it that out can take the largest frame.
func (b *outbox) makeRoom(m *mux) error {
	if len(b.out) < chunkSize/2 {
		return nil
	}
	return b.flush(m)
}

func (b *outbox) flush(m *mux) (err error) {
	if len(b.out) > 0 {
		_, err = m.carrier.Write(b.out)
		b.out = b.out[:0]
	}
	return err
}
