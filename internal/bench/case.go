// Package bench measures Verbline's paths through its public interface.
//
// # What moves
//
// As in ucx_perftest, each end sends the same buffer again and again and
// receives into another, with one call for each message at both ends. A reply
// is as long as its request. Counts and contents are checked when a round ends.
//
// # The clock
//
// Reading the clock takes as long as a small send, and nothing is ever
// subtracted for it. A round trip reads it once, between the send and the
// receive, when the caller would be waiting anyway; the time from one reading to
// the next is then one whole round trip. A one-way flow reads it once for each
// batch, and its time runs until the receiver has confirmed the last message.
// A remote read has no wait to hide the clock in, so reads, calls and leases that
// take less than two microseconds are timed in batches, and the Sample says how large.
package bench

import (
	"fmt"

	"github.com/verbline/verbline/internal/units"
)

// API names one of the library's interfaces.
type API string

// The interfaces.
const (
	Stream  API = "stream"  // net.Conn
	Message API = "message" // Channel, or Group among ranks
	Remote  API = "remote"  // one-sided access to a Region
	Call    API = "call"    // package call, with a handler that echoes
	Loan    API = "loan"    // Channel.Loan and Take, touching only the ends of each message
	Lease   API = "lease"   // a grant, the peer's read of the range, and the lease's end
)

// APIs lists every interface. A request to Serve names one by its place here.
func APIs() []API { return append(UsualAPIs(), Call, Loan, Lease) }

// UsualAPIs lists those that are measured unless the user chooses. Every release serves them.
func UsualAPIs() []API { return []API{Stream, Message, Remote} }

// Test names what is measured.
type Test string

// The tests. Rate and Bandwidth do the same work and count it differently.
const (
	Latency   Test = "latency"
	Rate      Test = "rate"
	Bandwidth Test = "bandwidth"
)

// MaxSize is the largest message that a Case may have.
const MaxSize = 64 << 20

// MaxConns is the most connections that a Case may have.
const MaxConns = 4096

// A Case is one kind of work.
type Case struct {
	API   API  `json:"api"`
	Test  Test `json:"test"`
	Size  int  `json:"size"`
	Write bool `json:"write,omitempty"` // Remote writes, where it would read
	// Conns is how many connections do the work at once, if more than one.
	Conns int `json:"conns,omitempty"`
}

func (c Case) String() string {
	return fmt.Sprintf("%s %s, %s", c.API, c.Test, units.Bytes(int64(c.Size)))
}

// Cases lists each test of each interface at each size. With no sizes, latency
// and rate take 64 bytes and bandwidth 1 MiB. A loan's latency also takes
// MaxSize, and a lease's latency and rate take 4 KiB.
func Cases(apis []API, sizes []int) []Case {
	var cases []Case
	for _, api := range apis {
		usual := map[Test][]int{Latency: {64}, Rate: {64}, Bandwidth: {1 << 20}}
		switch api {
		case Loan:
			usual[Latency] = []int{64, MaxSize}
		case Lease:
			usual[Latency], usual[Rate] = []int{4096}, []int{4096}
		}
		for _, test := range []Test{Latency, Rate, Bandwidth} {
			if len(sizes) > 0 {
				usual[test] = sizes
			}
			for _, size := range usual[test] {
				cases = append(cases, Case{API: api, Test: test, Size: size})
			}
		}
	}
	return cases
}
