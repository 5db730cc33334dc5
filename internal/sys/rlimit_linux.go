package sys

import "golang.org/x/sys/unix"

// addressSpaceLimit returns ulimit -v, in the kernel's own form.
func addressSpaceLimit() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_AS, &limit)
	return limit.Cur
}
