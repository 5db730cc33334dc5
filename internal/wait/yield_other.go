//go:build !linux

package wait

func yieldCPU() {}
