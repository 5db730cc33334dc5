//go:build !linux

package socklink

import "syscall"

// Here Wait does all the reading, and a goroutine all the writing.

func tryRead(syscall.RawConn, []byte) (int, error)  { return 0, nil }
func tryWrite(syscall.RawConn, []byte) (int, error) { return 0, nil }
