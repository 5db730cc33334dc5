package group

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
)

// features are the abilities that a rank announces in the first round.
type features byte

const (
	// featureFabricAddrs lets the third round carry RDMA addresses.
	featureFabricAddrs features = 1 << iota

	ownFeatures = featureFabricAddrs
)

// saltBytes is the length of the random text that starts rank 0's first part.
const saltBytes = 26

// commonFeatures returns the features that every rank has announced.
func commonFeatures(parts [][]byte) features {
	common := ownFeatures
	for rank, part := range parts {
		if rank == 0 {
			part = part[min(len(part), saltBytes):]
		}
		if len(part) == 0 {
			return 0
		}
		common &= features(part[0])
	}
	return common
}

// addresses are where one rank listens for messages.
type addresses struct {
	own    netip.AddrPort   // on all of its allowed paths
	fabric []netip.AddrPort // over RDMA alone
}

// encodeAddresses lists the listeners' addresses, as many as fit in a part.
func encodeAddresses(listeners []net.Listener) []byte {
	text := listeners[0].Addr().String()
	for _, l := range listeners[1:] {
		if longer := text + " " + l.Addr().String(); len(longer) <= maxPart {
			text = longer
		}
	}
	return []byte(text)
}

func parseAddresses(part []byte) (addresses, error) {
	var all []netip.AddrPort
	for text := range strings.SplitSeq(string(part), " ") {
		addr, err := netip.ParseAddrPort(text)
		if err != nil {
			return addresses{}, fmt.Errorf("gave the address %q", part)
		}
		all = append(all, addr)
	}
	return addresses{all[0], all[1:]}, nil
}

// exchangeAddresses is the third round.
func (j *joining) exchangeAddresses(ctx context.Context, listeners []net.Listener) ([]addresses, error) {
	parts, err := j.control.exchange(ctx, encodeAddresses(listeners))
	if err != nil {
		return nil, err
	}
	all := make([]addresses, j.Size)
	for rank, part := range parts {
		if all[rank], err = parseAddresses(part); err != nil {
			return nil, &RankError{rank, err}
		}
	}
	return all, nil
}
