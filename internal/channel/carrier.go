package channel

import (
	"context"
	"errors"
	"io"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
)

// A carrier is the byte stream under a wire. One goroutine reads and one
// writes; Close interrupts both.
type carrier = io.ReadWriteCloser

// A fileCarrier can also pass descriptors.
type fileCarrier interface {
	carrier
	// writeFiles is Write with files attached.
	writeFiles(p []byte, files region.Files) error
	// takeFiles returns the oldest files that came with the bytes read so far.
	takeFiles() (region.Files, error)
	// dropFiles closes the files that nobody took. Reading has ended.
	dropFiles()
}

var errNoFiles = errors.New("the region's descriptors did not arrive; this process may be out of descriptors (ulimit -n)")

// plain hides every other method of a user's connection.
type plain struct{ carrier }

// notes is a byte stream on a fabric's notes.
type notes struct {
	fabric link.Fabric
	ctx    context.Context
	cancel context.CancelFunc
	note   [link.MaxControl]byte
	unread []byte
}

func newNotes(fabric link.Fabric) *notes {
	n := &notes{fabric: fabric}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	return n
}

func (n *notes) Read(p []byte) (int, error) {
	for len(n.unread) == 0 {
		size, err := n.fabric.ReceiveControl(n.ctx, &n.note)
		if err != nil {
			return 0, err
		}
		n.unread = n.note[:size]
	}
	copied := copy(p, n.unread)
	n.unread = n.unread[copied:]
	return copied, nil
}

func (n *notes) Write(p []byte) (int, error) {
	for sent := 0; sent < len(p); sent += link.MaxControl {
		if err := n.fabric.SendControl(n.ctx, p[sent:min(sent+link.MaxControl, len(p))]); err != nil {
			return sent, err
		}
	}
	return len(p), nil
}

func (n *notes) Close() error {
	n.cancel()
	return nil
}
