package ibverbs

// A semaphore bounds the calls that may sleep in the kernel at once. Each holds a
// thread, so a burst of thousands of dials would otherwise make as many threads.
type semaphore chan struct{}

func newSemaphore() semaphore { return make(semaphore, 8) }

func (s semaphore) acquire() { s <- struct{}{} }
func (s semaphore) release() { <-s }
