//go:build !linux

package channel

import (
	"errors"
	"io"
	"net"

	"github.com/verbline/verbline/internal/link"
)

func connectSockets(io.ReadWriter, link.FileCarrier, bool) (fileCarrier, error) {
	return nil, errors.ErrUnsupported
}

func probeTCP(net.Conn) link.Delivery { return link.Delivery{} }
