package valkey

import (
	"fmt"

	"github.com/verbline/verbline/internal/rdma/immediate"
)

const (
	// window is how far a client gets ahead of the server. Valkey posts 1,024
	// receives and this package fewer. The rest are left for control messages.
	window = immediate.Receives - 32
	// askEvery is how many messages a client sends between two queries.
	askEvery = window / 3
)

// A pacer keeps a client from using up the server's receives, for which the
// protocol has no credits. The server handles messages in order and posts each
// receive again at once. So its answer to a GetServerFeature query proves that
// the receives of all earlier messages are back.
//
// The counts are of messages that use a receive, modulo 65,536.
type pacer struct {
	sent, confirmed uint16
	asked           uint16 // what was sent before the query that is outstanding
	waiting         bool
}

func (p *pacer) credits() int { return window - int(p.sent-p.confirmed) }

func (p *pacer) due() bool { return !p.waiting && p.sent-p.confirmed >= askEvery }

// ask returns the selector of the next query, which the server repeats in its answer.
func (p *pacer) ask() uint16 {
	p.asked, p.waiting = p.sent, true
	return p.asked
}

func (p *pacer) answered(selector uint16) error {
	if !p.waiting || selector != p.asked {
		return fmt.Errorf("it answered a query with selector %d, which was not asked", selector)
	}
	p.confirmed, p.waiting = p.asked, false
	return nil
}
