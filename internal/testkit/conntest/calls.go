package conntest

import (
	"bytes"
	"errors"
	"io"
	"net"
)

// Call sends request to an echo server, and checks what comes back into reply.
func Call(conn net.Conn, request, reply []byte) error {
	if _, err := conn.Write(request); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, reply); err != nil {
		return err
	}
	if !bytes.Equal(request, reply) {
		return errors.New("the reply differs from the request")
	}
	return nil
}
