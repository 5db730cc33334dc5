package bench

import (
	"context"
	"crypto/sha256"
	"io"
	"net"
	"slices"

	"github.com/verbline/verbline"
)

// AskEcho makes the Serve at the other end of conn an echo, which lets a client
// check every byte. size is the largest message, or the size of the Region.
//
//   - For Stream, the server returns the bytes, and closes after the last.
//   - For Message, both ends make a Channel, and the server returns each message.
//   - For Remote, both ends make a Channel, and the server sends the handle of a
//     zeroed Region. It answers each message with the Region's SHA-256.
func AskEcho(conn net.Conn, api API, size int) error {
	return greet(conn, echoMagic, slices.Index(APIs(), api), size)
}

func echo(ctx context.Context, node *verbline.Node, conn net.Conn, api API, size int) error {
	if api == Stream {
		// The wrappers keep io.Copy to plain reads and writes of this buffer.
		_, err := io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, size))
		return err
	}
	ch, err := newChannel(ctx, node, conn, size)
	if err != nil {
		return err
	}
	defer ch.Close()
	if api == Message {
		return answerEach(ctx, ch, func(message []byte) []byte { return message })
	}
	region, err := node.NewRegion(size, verbline.ReadWrite)
	if err != nil {
		return err
	}
	defer region.Close()
	if err := sendHandle(ctx, ch, region); err != nil {
		return err
	}
	return answerEach(ctx, ch, func([]byte) []byte {
		sum := sha256.Sum256(region.Bytes()[:size])
		return sum[:]
	})
}

func answerEach(ctx context.Context, ch *verbline.Channel, answer func([]byte) []byte) (err error) {
	for message := []byte(nil); err == nil; {
		if message, err = ch.Recv(ctx, message); err == nil {
			err = ch.Send(ctx, answer(message))
		}
	}
	return err
}
