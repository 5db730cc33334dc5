package verbline_test

import (
	"io"
	"testing"

	"github.com/verbline/verbline"
)

func TestStatsOfAStalledConnection(t *testing.T) {
	for _, path := range only(shm, rdma) {
		t.Run(path.String(), func(t *testing.T) {
			s := newSite(t, path)
			dialed, accepted := s.pair(t, path)
			a, b := dialed.(*verbline.Conn), accepted.(*verbline.Conn)
			const size = 24 << 20
			written := make(chan error)
			go func() {
				_, err := a.Write(make([]byte, size))
				written <- err
			}()
			_, err := io.ReadFull(b, make([]byte, 77))
			check(t, err)
			eventually(t, "the Write in progress is counted", func() bool {
				from, to, sum := a.Stats(), b.Stats(), s.Stats().Paths[path-1]
				unread := int(from.BytesWritten) - 77
				return unread >= 4<<20 && from.WriteBlocked > 0 && to.WriteBlocked == 0 && to.BytesRead == 77 &&
					from.SendQueue >= unread && from.SendQueue <= unread+77 && to.RecvQueue >= 2<<20 && to.RecvQueue <= unread &&
					sum.BlockedWriters == 1 && sum.SendQueue == from.SendQueue && sum.RecvQueue == to.RecvQueue && sum.BytesWritten == from.BytesWritten
			})
			if all := s.Conns(); len(all) != 2 || all[0].Local != a.LocalAddr().String() || all[1].Remote != all[0].Local || all[1].Path != path {
				t.Errorf("the Node lists %+v", all)
			}
			_, err = io.CopyN(io.Discard, b, size-77)
			check(t, err)
			check(t, <-written)
			eventually(t, "the queues are empty", func() bool { return a.Stats().SendQueue == 0 && b.Stats().RecvQueue == 0 })
			check(t, a.Close())
			if last := a.Stats(); last.BytesWritten != size || last.WriteBlocked != 0 || len(s.Conns()) != 1 {
				t.Errorf("after Close: %+v", last)
			}
		})
	}
}

func TestAPathThatTheHostLacksIsNoEvent(t *testing.T) {
	node := openNode(t, verbline.Config{})
	s := listenOn(t, node, "tcp", loopback().String()+":0")
	listenOn(t, node, "unix", "@"+s.address)
	if n := node.Stats().Events[verbline.EventListenerDown]; n != 0 {
		t.Errorf("%d listener_down events for %+v", n, s.listener.Paths())
	}
}
