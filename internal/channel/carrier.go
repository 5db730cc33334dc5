package channel

import (
	"context"
	"errors"
	"io"
	"net"
	"os"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
)

// A carrier is the byte stream under a mux, together with the way in which
// regions are shared beside it. There is one for each mode of a channel:
// plainCarrier, fabricCarrier and socketCarrier.
//
// One goroutine reads and accepts, and one writes and offers. Close interrupts both.
type carrier interface {
	io.ReadWriteCloser
	// offer is the owner's side of an attachment. It prepares the peer's access
	// to a grant, and the next Write carries the frame that describes it.
	offer(*region.Grant) (offer, error)
	// accept is the holder's side. It returns errBadOffer for an offer that an
	// honest peer would not make in this mode.
	accept(*mux, remote.Grant, offer) (remote.Accessor, error)
	// release frees what was offered and not accepted. Reading has ended.
	release()
}

// A fileCarrier is a carrier whose frames can have files with them.
type fileCarrier interface {
	carrier
	// addFiles has the next Write carry the files, and then close them.
	addFiles([]*os.File)
	// takeFiles returns the oldest files that came with the bytes read so far.
	takeFiles(count int) ([]*os.File, error)
}

// An offer says how a holder reaches a region.
type offer struct {
	way uint8    // wayFiles, wayKey and hasAtomics
	key link.Key // with wayKey
}

var errBadOffer = errors.New("the offer does not suit the channel's mode")

// A plainCarrier is the user's connection, in framed mode. Access is emulated.
type plainCarrier struct{ io.ReadWriteCloser }

func (plainCarrier) offer(*region.Grant) (offer, error) { return offer{}, nil }
func (plainCarrier) release()                           {}

func (plainCarrier) accept(m *mux, grant remote.Grant, o offer) (remote.Accessor, error) {
	if o.way&(wayFiles|wayKey) != 0 {
		return nil, errBadOffer
	}
	return remote.Emulated(m.pipeline, m, grant.ID), nil
}

// A fabricCarrier is an RDMA link's control messages. The device does the access.
type fabricCarrier struct {
	fabric  link.Fabric
	ctx     context.Context
	cancel  context.CancelFunc
	message [link.MaxControl]byte
	unread  []byte
}

func newFabricCarrier(fabric link.Fabric) *fabricCarrier {
	c := &fabricCarrier{fabric: fabric}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

func (c *fabricCarrier) offer(grant *region.Grant) (o offer, err error) {
	if o.way = wayKey; c.fabric.Domain().Atomics() {
		o.way |= hasAtomics
	}
	o.key, err = grant.Key(c.fabric.Domain())
	return o, err
}

func (c *fabricCarrier) accept(m *mux, _ remote.Grant, o offer) (remote.Accessor, error) {
	if o.way&(wayFiles|wayKey) != wayKey {
		return nil, errBadOffer
	}
	return remote.Device(m.pipeline, o.key, o.way&hasAtomics != 0), nil
}

func (c *fabricCarrier) release() {}

// A cutOffError ends a link through which the peer's device can start nothing more:
// the peer has closed it after its last operation, or the queue pair is destroyed.
type cutOffError struct{ error }

func (e cutOffError) Unwrap() error { return e.error }

func (c *fabricCarrier) Read(p []byte) (int, error) {
	for len(c.unread) == 0 {
		size, err := c.fabric.ReceiveControl(c.ctx, &c.message)
		switch {
		case err == nil:
		case errors.Is(err, io.EOF):
			return 0, cutOffError{errPeerClosed}
		case errors.Is(err, net.ErrClosed), c.ctx.Err() != nil:
			return 0, err
		default:
			return 0, cutOffError{err}
		}
		c.unread = c.message[:size]
	}
	copied := copy(p, c.unread)
	c.unread = c.unread[copied:]
	return copied, nil
}

func (c *fabricCarrier) Write(p []byte) (int, error) {
	for sent := 0; sent < len(p); sent += link.MaxControl {
		if err := c.fabric.SendControl(c.ctx, p[sent:min(sent+link.MaxControl, len(p))]); err != nil {
			return sent, err
		}
	}
	return len(p), nil
}

func (c *fabricCarrier) Close() error {
	c.cancel()
	return nil
}
