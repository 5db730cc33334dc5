// Package verbline moves bytes between processes on the fastest path that they share:
// shared memory on one host, RDMA between hosts, and TCP otherwise. RDMA (remote
// direct memory access) lets network adapters copy bytes between the memory of two
// hosts without the kernel's help. Shared memory and RDMA are called the fast paths.
//
// # Connections
//
// Change net.Listen to [Listen] and net.Dial to [Dial], and net/http, gRPC and
// crypto/tls run on top unchanged:
//
//	listener, err := verbline.Listen("tcp", ":8080")
//	conn, err := verbline.Dial("tcp", "cache:8080")
//
// A listener accepts on every path at one address, and a dial takes the first path
// that works. A connection that takes TCP is an ordinary one from package net, so the
// other end need not use Verbline. [PathOf] says which path a connection has.
//
// # Nodes
//
// A [Node] holds the settings and resources that connections share. Listen and Dial
// use the [Default] one, which takes its settings from the VERBLINE_ environment
// variables that [Config] lists. [Node.Conns] and [Node.Stats] show what the
// connections are doing, and [Node.Events] reports why a dial could not use a path.
//
// # Messages and remote memory
//
// A [Channel] turns a connection into one that carries whole messages. Through it, a
// process can also read and write a [Region] of memory that its peer offers.
//
// # Security
//
// The fast paths bypass packet filters, NAT and service meshes, and they do not
// encrypt. TLS works on top of them, and VERBLINE_PATHS=tcp turns them off.
//
// # Compatibility
//
// A program that is written against a release of this module works with every later
// release. A peer that runs a released version keeps talking to a newer one on the
// fast paths.
package verbline
