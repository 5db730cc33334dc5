package main

import (
	"encoding/binary"
	"net"

	"github.com/verbline/verbline"
)

// storeSteps pair this tree with the first release, which has no loans, leases or
// calls. These are the release's parts, and store_tree.go replaces them.
var storeSteps = []step{
	{"loans and remote access", serveStore, serveStore},
	{"calls", answerCall, answerCall},
}

const storeRegionSize = 2 << 20

func serveStore(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	for i, p := range eachMessage {
		receive(ch, i, p)
		send(ch, i, p)
	}
	region := get(e.node.NewRegion(storeRegionSize, verbline.ReadWrite))
	must(ch.Send(ctx, get(region.Handle(verbline.ReadWrite))))
	for i, size := range sizes {
		receive(ch, i, []byte{byte(i)})
		expectBytes(region.Bytes()[:size], data(i, size))
		must(ch.Send(ctx, nil))
	}
	receive(ch, 0, []byte("done"))
	must(ch.Close())
	must(region.Close())
}

// answerCall speaks the protocol of package call with plain messages, and echoes one request.
func answerCall(e *end, conn net.Conn) {
	const hello, reply, limit = 1, 4, 1
	ch := e.channel(conn, verbline.ChannelConfig{})
	must(ch.Send(ctx, append(binary.LittleEndian.AppendUint64(nil, limit<<32|hello), "VLCALL\x00\x01"...)))
	message := get(ch.Recv(ctx, nil))
	message[0] = reply
	must(ch.Send(ctx, message))
	expectEOF(ch)
}
