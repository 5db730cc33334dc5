//go:build go1.28

package wait

func collecting() bool { return false }
