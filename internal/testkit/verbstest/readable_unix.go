//go:build unix

package verbstest

import "golang.org/x/sys/unix"

// readable waits for fd, and reports false if waitLimit runs out first.
func readable(fd int) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(waitLimit.Milliseconds()))
		if err != unix.EINTR {
			return n == 1
		}
	}
}
