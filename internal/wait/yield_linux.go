package wait

import "golang.org/x/sys/unix"

// yieldCPU lets another thread run, which may be the very peer that is awaited.
func yieldCPU() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
