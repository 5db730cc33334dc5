// Package rsocket tests the rsocket protocol against unmodified programs under
// rdma-core's preload library. Run it with scripts/test-kernel.
package rsocket
