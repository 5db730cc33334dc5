//go:build !linux

package softroce

import (
	"errors"
	"fmt"
	"net/netip"
)

func openSocket(netip.Addr) (Carrier, CarrierInfo, error) {
	return nil, CarrierInfo{}, fmt.Errorf("the software device needs Linux: %w", errors.ErrUnsupported)
}

func checkMapping([]byte, bool) error { return nil }
