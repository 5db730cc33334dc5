package channel

import (
	"bufio"
	"errors"
	"io"

	"github.com/verbline/verbline/internal/region"
)

func (m *mux) runReader() error {
	size := 512
	if m.framed != nil {
		size = 8 << 10
	}
	r := bufio.NewReaderSize(m.carrier, size)
	body := make([]byte, maxText)
	for {
		if err := m.readFrame(r, body); err != nil {
			return carrierError(err)
		}
	}
}

// carrierError gives the many ways in which a stream just ends the one errno.
func carrierError(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.ErrClosedPipe) {
		return errPeerGone
	}
	return err
}

func (m *mux) readFrame(r io.Reader, body []byte) error {
	if _, err := io.ReadFull(r, body[:frameHeaderSize]); err != nil {
		return err
	}
	f, err := parseFrame(body)
	switch {
	case err != nil:
		return err
	case !m.expects(f.kind):
		return protocolError("a frame of kind %d does not suit the channel's mode and features", f.kind)
	case f.kind == frameData:
		return m.framed.receiveData(r, f.size)
	case f.kind == frameDone:
		return m.receiveDone(r, f)
	case f.kind == frameAccess:
		body = body[:fixedSize]
	default:
		body = body[:f.size]
	}
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	switch f.kind {
	case frameCredit:
		return m.framed.receiveCredit(word(body, 0))
	case frameAttach:
		return m.owe(reply{tag: f.tag, token: region.Token(body)})
	case frameAccess:
		return m.receiveAccess(r, f, body)
	case frameGranted:
		return m.receiveGranted(f, body)
	case frameFailed:
		return m.receiveFailed(f, body)
	case frameRevoked:
		m.receiveRevoked(word(body, 0))
		return nil
	case frameClose:
		return errPeerClosed
	}
	if f.kind < frameSegment {
		return m.receiveLease(f, body)
	}
	return m.loans.receive(f, body)
}

// expects reports whether an honest peer may send a kind of frame on this channel.
func (m *mux) expects(kind frameKind) bool {
	switch {
	case kind >= frameSegment:
		return m.loans != nil
	case kind >= frameAttachLease:
		return m.features&flagLeases != 0
	case kind == frameClose && m.files != nil:
		return m.features&flagGoodbye != 0
	}
	return kind > frameClose || m.framed != nil
}
