package main

import (
	"encoding/binary"

	"github.com/verbline/verbline/call"
)

// A request is an operation, a number and a key. Values never travel in calls: the
// server answers with a lease, and the client reads or writes the arena itself.
const (
	opLookUp  = iota // answered by the handle of a read-only lease on the value
	opReserve        // number: a size; answered by a reservation and the handle of its lease
	opCommit         // number: a reservation whose value has been written

	numberSize = 8
	maxKey     = 1024
	maxValue   = 64 << 20
	maxMessage = call.HeaderSize + 1 + numberSize + maxKey
)

var (
	errMiss    = &call.Error{Code: 1, Message: "not in the cache"}
	errEvicted = &call.Error{Code: 2, Message: "the reservation was evicted"}
)

func encode(op byte, number uint64, key string) []byte {
	return append(binary.LittleEndian.AppendUint64([]byte{op}, number), key...)
}
