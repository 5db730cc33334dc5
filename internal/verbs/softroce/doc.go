// Package softroce is a RoCEv2 device and connection manager in Go. It needs
// no privilege, cgo or kernel module, and other RDMA stacks accept it as a peer.
//
// [New] runs the device on a UDP socket. The protocol is a state machine apart
// from the socket, so package testkit/simnet can also run it on a simulated network.
//
// The device is as strict as the kernel, so that its users' mistakes show: a
// state change needs exactly the attributes that ibv_modify_qp documents, a
// queue slot is free only once a completion has been polled, an object with
// children refuses to close, a closed object refuses every call, and the READ
// depths that a connection request proposes may exceed what the device accepts.
package softroce
