package main

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

// serve runs until ctx ends. All clients share one arena.
func serve(ctx context.Context, node *verbline.Node, listener net.Listener, arenaSize int) error {
	defer listener.Close()
	arena, err := node.NewRegion(arenaSize, verbline.ReadWrite)
	if err != nil {
		return err
	}
	defer arena.Close()

	var server call.Server
	var clients sync.WaitGroup
	s := newStore(arena)
	ctx, cancel := context.WithCancel(ctx)
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			clients.Go(func() { serveClient(ctx, node, &server, s, conn) })
		}
	}
	if ctx.Err() != nil {
		err = nil
	}
	cancel()
	defer clients.Wait()
	lastCalls, stop := context.WithTimeout(context.Background(), 5*time.Second)
	defer stop()
	return errors.Join(err, server.Shutdown(lastCalls))
}

func serveClient(ctx context.Context, node *verbline.Node, server *call.Server, s *store, conn net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	ch, err := node.NewChannel(ctx, conn, verbline.ChannelConfig{MaxMessageSize: maxMessage})
	if err != nil {
		return
	}
	defer s.forget(ch)
	_ = server.Serve(ch, func(ctx context.Context, request, reply []byte) ([]byte, error) {
		if len(request) < 1+numberSize {
			return nil, errors.New("the request is too short")
		}
		number, key := binary.LittleEndian.Uint64(request[1:]), string(request[1+numberSize:])
		switch request[0] {
		case opLookUp:
			lease, err := s.lookUp(ch, key)
			return lease.AppendHandle(reply), err
		case opReserve:
			id, lease, err := s.reserve(ctx, ch, key, int64(number))
			return lease.AppendHandle(binary.LittleEndian.AppendUint64(reply, id)), err
		case opCommit:
			return nil, s.commit(ctx, ch, number)
		}
		return nil, errors.New("the operation is unknown")
	})
}
