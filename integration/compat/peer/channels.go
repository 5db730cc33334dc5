package main

import (
	"context"
	"io"
	"net"
	"time"

	"github.com/verbline/verbline"
)

var channelSteps = []step{
	{"messages", sendMessages, echoMessages},
	{"messages through a wrapper", func(e *end, conn net.Conn) { sendMessages(e, struct{ net.Conn }{conn}) }, echoMessages},
	{"flood and close", flood, drain},
	{"cancelled send", cancelSend, skipCancelled},
	{"size limit", limitSize, meetLimit},
}

// channel makes a Channel, and checks that it is direct wherever it can be.
func (e *end) channel(conn net.Conn, config verbline.ChannelConfig) *verbline.Channel {
	_, bare := conn.(*verbline.Conn)
	theirs := []byte{0}
	get(conn.Write([]byte{map[bool]byte{true: 1}[bare]}))
	get(io.ReadFull(conn, theirs))
	ch := get(e.node.NewChannel(ctx, conn, config))
	direct := bare && theirs[0] == 1
	expect(ch.Direct() == direct, "Direct is %t, want %t", ch.Direct(), direct)
	return ch
}

// send sends p by a copy or in a reserved buffer, depending on i.
func send(ch *verbline.Channel, i int, p []byte) {
	if i%2 == 0 {
		must(ch.Send(ctx, p))
		return
	}
	out := get(ch.Reserve(ctx, len(p)+i%3))
	must(out.Send(ctx, copy(out.Bytes(), p)))
}

// receive expects a message, and copies or borrows it, depending on i.
func receive(ch *verbline.Channel, i int, want []byte) {
	if i/2%2 == 0 {
		expectBytes(get(ch.Recv(ctx, nil)), want)
		return
	}
	in := get(ch.Borrow(ctx))
	expectBytes(in.Bytes(), want)
	in.Release()
}

// eachMessage yields every size four times, for each way to send and to receive.
func eachMessage(yield func(int, []byte) bool) {
	for n, size := range append([]int{0, 5 << 20}, sizes...) {
		for i := 4 * n; i < 4*n+4; i++ {
			if !yield(i, data(i, size)) {
				return
			}
		}
	}
}

func expectEOF(ch *verbline.Channel) {
	_, err := ch.Recv(ctx, nil)
	expectError(err, io.EOF)
	must(ch.Close())
}

func sendMessages(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	for i, p := range eachMessage {
		send(ch, i, p)
		receive(ch, i, p[:min(len(p), 100)])
	}
	must(ch.Close())
}

func echoMessages(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	for i, p := range eachMessage {
		receive(ch, i, p)
		send(ch, i, p[:min(len(p), 100)])
	}
	expectEOF(ch)
}

const floodMessages = 20_000

func flood(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	for i := range floodMessages {
		send(ch, i, data(i, i%500))
	}
	must(ch.Close())
}

func drain(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	for i := range floodMessages {
		receive(ch, i, data(i, i%500))
	}
	expectEOF(ch)
}

// cancelSend gives up a message that is larger than any buffer. The peer reads
// nothing until a second connection tells it to.
func cancelSend(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	expectError(ch.Send(brief, make([]byte, 64<<20)), context.DeadlineExceeded)
	signal := get(e.connect())
	must(signal.Close())
	must(ch.Send(ctx, data(1, 100)))
	must(ch.Close())
}

func skipCancelled(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	signal := get(e.connect())
	get(io.ReadAll(signal))
	must(signal.Close())
	receive(ch, 0, data(1, 100))
	expectEOF(ch)
}

func limitSize(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{MaxMessageSize: 1000})
	receive(ch, 0, data(0, 1000))
	expectEOF(ch)
}

func meetLimit(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	expectError(ch.Send(ctx, data(0, 1001)), verbline.ErrMessageTooLarge)
	must(ch.Send(ctx, data(0, 1000)))
	must(ch.Close())
}
