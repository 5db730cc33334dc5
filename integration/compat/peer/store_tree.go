package main

import (
	"errors"
	"net"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

func init() {
	for i, part := range []func(*end, net.Conn){useStore, makeCall} {
		storeSteps[i].first, storeSteps[i].second = part, part
	}
}

// useStore checks that each feature falls back, or says that it is unsupported.
func useStore(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	var held []verbline.Incoming
	for i, p := range eachMessage {
		if i%2 == 0 {
			out := get(ch.Loan(ctx, len(p)))
			must(out.Send(ctx, copy(out.Bytes(), p)))
		} else {
			must(ch.SendParts(ctx, p[:len(p)/3], p[len(p)/3:]))
		}
		held = append(held, get(ch.Take(ctx)))
	}
	for i, p := range eachMessage {
		expectBytes(held[i].Bytes(), p)
		held[i].Release()
	}

	local := get(e.node.NewRegion(storeRegionSize, verbline.ReadWrite))
	_, err := ch.Grant(local, 0, 1, verbline.ReadOnly)
	expectError(err, errors.ErrUnsupported)

	remote := get(ch.Attach(ctx, get(ch.Recv(ctx, nil))))
	for i, size := range sizes {
		must(remote.WriteNotify(ctx, data(i, size), 0, []byte{byte(i)}))
		receive(ch, 0, nil)
		must(remote.StartWrite(data(i+1, size), 0).Wait(ctx))
		must(remote.StartRead(local.Bytes()[:size], 0).Wait(ctx))
		expectBytes(local.Bytes()[:size], data(i+1, size))
	}
	must(ch.Err())
	must(ch.Send(ctx, []byte("done")))
	<-ch.Done()
	expect(ch.Err() != nil && ch.Path() == e.path, "the Channel has ended on %v with %v", ch.Path(), ch.Err())
	expectEOF(ch)
	must(local.Close())
}

func makeCall(e *end, conn net.Conn) {
	client := get(call.NewClient(ctx, e.channel(conn, verbline.ChannelConfig{})))
	expectBytes(get(client.Call(ctx, data(1, 100_000), nil)), data(1, 100_000))
	must(client.Close())
}
