//go:build !unix

package verbstest

// No driver has descriptors here.
func readable(int) bool { return false }
