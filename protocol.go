package verbline

import (
	"fmt"
	"strings"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/rdma/rsocket"
	"github.com/verbline/verbline/internal/rdma/valkey"
)

// A Protocol is a way of carrying a stream over RDMA. Both ends must use the same one.
// Choose it in [Dialer.Protocol] and [ListenConfig.Protocols].
//
// The protocols other than ProtocolVerbline reach programs that do not use this
// package. They do not work on iWARP, their buffers have a fixed size, and their
// connections do not resume after an outage. A [Channel] on them is framed.
type Protocol uint8

const (
	// ProtocolVerbline is the default, and the only one with every feature.
	ProtocolVerbline Protocol = iota
	// ProtocolValkey is the RDMA transport of valkey-server and valkey-cli. It
	// has no half-close, so [Conn.CloseWrite] fails with errors.ErrUnsupported.
	// A peer that exits without closing looks like one that closed.
	ProtocolValkey
	// ProtocolRsocket is the protocol of rdma-core's rsockets. An unmodified program
	// speaks it when librspreload.so is in its LD_PRELOAD.
	ProtocolRsocket
)

var protocols = [...]struct {
	name string
	wire rdma.Protocol
}{
	ProtocolVerbline: {"verbline", native.Protocol{}},
	ProtocolValkey:   {"valkey", valkey.Protocol{}},
	ProtocolRsocket:  {"rsocket", rsocket.Protocol{}},
}

// String returns "verbline", "valkey" or "rsocket".
func (p Protocol) String() string {
	if int(p) >= len(protocols) {
		return fmt.Sprintf("Protocol(%d)", uint8(p))
	}
	return protocols[p].name
}

// MarshalText returns the protocol's name.
func (p Protocol) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads a protocol's name, in any letter case.
func (p *Protocol) UnmarshalText(text []byte) error {
	for i, known := range protocols {
		if strings.EqualFold(strings.TrimSpace(string(text)), known.name) {
			*p = Protocol(i)
			return nil
		}
	}
	return fmt.Errorf("%q is not a protocol: choose from verbline, valkey and rsocket", text)
}

func (p Protocol) check() error {
	if int(p) >= len(protocols) {
		return fmt.Errorf("%v is not a protocol", p)
	}
	return nil
}

// wireProtocols returns what a listener serves.
func wireProtocols(chosen []Protocol) (served []rdma.Protocol, _ error) {
	if len(chosen) == 0 {
		chosen = []Protocol{ProtocolVerbline}
	}
	for _, p := range chosen {
		if err := p.check(); err != nil {
			return nil, err
		}
		served = append(served, protocols[p].wire)
	}
	return served, nil
}
