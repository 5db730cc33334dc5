package channel

import (
	"context"
	"encoding/binary"

	"github.com/verbline/verbline/internal/remote"
)

// WriteNotify writes a range of part, and sends message so that it arrives after
// the write. It waits for the write's acknowledgement first only if it must.
func (c *Channel) WriteNotify(ctx context.Context, part remote.Part, r remote.Range, message []byte) error {
	if len(message) > c.maxSize {
		return c.badSize(len(message))
	}
	sent := false
	if err := remote.WriteThen(ctx, part, r, func() { sent = c.sendBehindWrite(message) }); err != nil || sent {
		return err
	}
	return c.Send(ctx, message)
}

// sendBehindWrite sends a message in one piece, if it can do that without waiting
// and on the link that carries the channel's writes.
func (c *Channel) sendBehindWrite(message []byte) bool {
	if c.mux.files != nil || len(message) > c.onePiece { // on shm, an emulated write goes through the socket
		return false
	}
	size := headerSize + len(message)
	room := c.out.TryReserve(size)
	if room == nil {
		return false
	}
	defer c.out.Unlock()
	if len(room) < size || c.conn.Info().Fabric != c.mux.fabric {
		_ = c.out.Commit(0, false) // Send meets a failure again
		return false
	}
	binary.LittleEndian.PutUint64(room, recordHeader(recordWhole, len(message)))
	copy(room[headerSize:], message)
	return c.out.Commit(size, false) == nil
}
