package verbline

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/verbline/verbline/internal/conntable"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/quota"
)

// ConnStats describes a [Conn] at one moment. The byte counts include a Write that is
// still in progress. If the connection carries a [Channel], they also include the
// headers of its messages.
type ConnStats struct {
	Path         Path      `json:"path"`
	Device       string    `json:"device"`
	Local        string    `json:"local"`
	Remote       string    `json:"remote"`
	Opened       time.Time `json:"opened"`
	BytesRead    uint64    `json:"bytes_read"`
	BytesWritten uint64    `json:"bytes_written"`
	// SendQueue counts the bytes written that the peer's program has not read. On RDMA
	// it follows the peer's last report, so it can be out of date.
	SendQueue int `json:"send_queue"`
	// RecvQueue counts the bytes that have arrived and have not been read.
	RecvQueue int `json:"recv_queue"`
	// WriteBlocked is how long a writer has been waiting for room, or 0.
	WriteBlocked time.Duration `json:"write_blocked_ns"`
	// Moves counts the times that the connection has moved to a new link, by resuming
	// after an outage or by dialling a restarted listener again.
	Moves int `json:"moves"`
}

// An openConn is what a Node knows of one of its connections.
type openConn struct {
	stream *stream.Conn
	path   Path // on which it began, and under which its bytes are counted
	opened time.Time
}

func (c *openConn) stats() ConnStats {
	s, path := c.stream.Stats(), pathOfStream(c.stream)
	return ConnStats{
		Path: path, Device: cmp.Or(c.stream.Info().Device, path.String()),
		Local: c.stream.LocalAddr().String(), Remote: c.stream.RemoteAddr().String(), Opened: c.opened,
		BytesRead: s.Read, BytesWritten: s.Written, SendQueue: s.SendQueue, RecvQueue: s.RecvQueue, WriteBlocked: s.Blocked, Moves: s.Moves,
	}
}

// Stats returns the connection's present state. It does not wait for calls in progress.
func (c *Conn) Stats() ConnStats { return c.open.stats() }

// Conns returns the state of each open [Conn] of the Node, the oldest first.
// Connections that package net made are not included.
func (n *Node) Conns() []ConnStats {
	var all []ConnStats
	for _, c := range n.openConns() {
		all = append(all, c.stats())
	}
	slices.SortFunc(all, func(a, b ConnStats) int { return a.Opened.Compare(b.Opened) })
	return all
}

func (n *Node) openConns() []*openConn {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Keys(n.conns))
}

// sampler returns the function that refreshes the connection's row in the Node's table.
func (c *openConn) sampler(state string) func() conntable.Sample {
	local := c.stream.LocalAddr()
	localText := local.String()
	return func() conntable.Sample {
		if now := c.stream.LocalAddr(); now != local {
			local, localText = now, now.String()
		}
		s, info := c.stream.Stats(), c.stream.Info()
		return conntable.Sample{
			State: state, Path: pathOfStream(c.stream).String(), Device: info.Device, Local: localText, Identity: info.Identity,
			SendQueue: int64(s.SendQueue), RecvQueue: int64(s.RecvQueue), Moves: uint64(s.Moves),
		}
	}
}

// show lists the listener in the Node's table, with a row for each fast path that this host has.
func (l *listener) show() {
	for _, s := range l.status() {
		if s.Path.plain() || s.expected() {
			continue
		}
		row := l.node.table.NewRow()
		l.rows = append(l.rows, row)
		l.node.table.Show(row, time.Now(), "", func() conntable.Sample {
			sample := conntable.Sample{State: conntable.Down, Path: s.Path.String(), Local: l.addr.String()}
			if fast := l.fast[s.Path]; fast.Listener != nil && fast.Live() == nil {
				sample.State = conntable.Listening
			}
			return sample
		})
	}
}

// describeLimits has a line for each limit of a quota group and those below it.
func describeLimits(g *quota.Group) string {
	var text strings.Builder
	for _, group := range appendQuotaStats(nil, g) {
		for _, u := range group.Usage {
			if u.Limit != quota.Max {
				fmt.Fprintf(&text, "quota %s %s %v: %d of %d\n", group.Group, u.Device, u.Resource, u.Use, u.Limit)
			}
		}
	}
	return text.String()
}
