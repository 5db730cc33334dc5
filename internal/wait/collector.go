//go:build !go1.28

package wait

import (
	"sync/atomic"
	_ "unsafe" // for linkname
)

// Go has no API that says whether a collection is under way. It keeps this
// variable for packages that ask (go.dev/issue/67401). It is only a hint here,
// so a release that has not been tried goes without it.
//
//go:linkname writeBarrier runtime.writeBarrier
var writeBarrier struct {
	enabled uint32
	_       uint64
}

// collecting reports whether the garbage collector is marking.
func collecting() bool { return atomic.LoadUint32(&writeBarrier.enabled) != 0 }
