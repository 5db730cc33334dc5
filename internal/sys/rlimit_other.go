//go:build !linux

package sys

func addressSpaceLimit() uint64 { return 0 }
