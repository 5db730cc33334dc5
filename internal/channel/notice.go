package channel

import (
	"cmp"
	"os"

	"github.com/verbline/verbline/internal/lease"
)

// maxNotices is more than a peer that reads its frames can leave waiting.
const maxNotices = 2 * lease.Max

// words are the body of a notice, of which its kind uses the first few.
type words [3]uint64

// A notice is a frame that answers no request and waits for no answer.
type notice struct {
	kind  frameKind
	code  uint8
	words words
	files []*os.File // go with the frame, and are then closed
}

// post queues a notice for the writer. It never blocks.
func (m *mux) post(n notice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.postLocked(n)
}

func (m *mux) postLocked(n notice) {
	switch {
	case m.finished:
		closeFiles(n.files)
	case len(m.notices) == maxNotices:
		closeFiles(n.files)
		go m.stop(protocolError("it does not read its frames"))
	default:
		m.notices = append(m.notices, n)
		m.work.Notify()
	}
}

// announce adds a notice to the outbox.
func (b *outbox) announce(m *mux, n *notice) error {
	b.out = appendFrame(b.out, frame{kind: n.kind, code: n.code}, n.words[:bodySizes[n.kind][0]/wordSize]...)
	switch {
	case n.files != nil:
		m.files.addFiles(n.files)
		n.files = nil
		return b.flush(m) // one Write carries the files of only one frame
	case n.kind == frameClose:
		return cmp.Or(b.flush(m), errSaidGoodbye)
	}
	return b.makeRoom(m)
}

func closeFiles(files []*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}
