//go:build go1.28

package spin

func collecting() bool { return false }
