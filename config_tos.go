package verbline

import (
	"runtime"
	"sync"
	"weak"
)

// Node.Config gives a TOS that points to 0 where none was set. Passed on to Open,
// such a pointer must still mean "not set", because an explicit 0 overrides the
// host's default class. unsetTOS holds a weak.Pointer to each of them.
var unsetTOS sync.Map

func newUnsetTOS() *int {
	tos := new(int)
	key := weak.Make(tos)
	unsetTOS.Store(key, nil)
	runtime.AddCleanup(tos, func(key weak.Pointer[int]) { unsetTOS.Delete(key) }, key)
	return tos
}

// TOSIsSet reports whether TOS overrides the host's default traffic class. It is false
// if TOS is nil. It is also false for the result of [Node.Config] on a Node whose TOS
// was not set, although TOS there points to 0.
func (c Config) TOSIsSet() bool {
	if c.TOS == nil {
		return false
	}
	_, unset := unsetTOS.Load(weak.Make(c.TOS))
	return !unset || *c.TOS != 0
}
