package verbline

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/verbline/verbline/internal/rails"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/units"
	"github.com/verbline/verbline/quota"
)

// Config holds a Node's settings. A field that you leave at its zero value is read
// from the environment variable that its comment names, and has its default if that is
// not set either. For a bad value, [Open] returns an error that names the field or the
// variable.
type Config struct {
	// Paths are the allowed paths, in order of preference. Without PathTCP, a dial
	// fails if no fast path works. The variable is VERBLINE_PATHS, and the default is
	// shm,rdma,tcp.
	Paths []Path
	// FallbackDelay is how long a dial waits for an answer on a fast path before it
	// tries the next path. If a peer has not answered in that time, later dials skip
	// the path until the peer answers a probe in the background. The variable is
	// VERBLINE_FALLBACK_DELAY, and the default is 300 ms.
	FallbackDelay time.Duration
	// SHMUsers are the other users, by name or number, with whom this process may
	// share memory. Each end must list the other. The variable is VERBLINE_SHM_USERS.
	SHMUsers []string
	// Spin says whether a goroutine that waits on a fast path may poll briefly before
	// it sleeps. Without polling, waiting uses no CPU time, but each message costs a
	// wake-up, as on a socket. While any Node with Spin false is open, nothing in the
	// process polls. The variable is VERBLINE_SPIN, and the default is true.
	Spin *bool

	// SoftRoCE is an address of this host on which to run the software device, an RDMA
	// adapter written in Go, in place of the host's adapters. It is slower than TCP,
	// and meant for development and tests. The variable is VERBLINE_SOFT_ROCE.
	SoftRoCE netip.Addr
	// IWARP allows iWARP adapters even though Paths includes PathTCP. iWARP is RDMA
	// over TCP, and competes with TCP for port numbers. So every host must run the
	// port mapper iwpmd, or a dial sends its iWARP handshake to the TCP server. If
	// Paths does not include PathTCP, iWARP is always allowed. The variable is
	// VERBLINE_IWARP, and the default is false.
	IWARP bool
	// CQSize is the number of entries in a new completion queue, in which an adapter
	// reports finished operations. It is capped at the device's maximum. The variable
	// is VERBLINE_CQ_SIZE. The default is 2047, because adapters add one entry and
	// round up to a power of two.
	CQSize int
	// RetryCount is how many times the adapter sends a packet again before it gives
	// up, from 0 to 7. The dialer's value applies to both ends. The variable is
	// VERBLINE_RETRY_COUNT, and the default is 7.
	RetryCount *int
	// RNRRetryCount is how many times the adapter tries again when the peer answers
	// "receiver not ready", from 0 to 7, where 7 means for ever. The variable is
	// VERBLINE_RNR_RETRY_COUNT, and the default is 7.
	RNRRetryCount *int
	// AckTimeout is how long the adapter waits for an acknowledgement before it sends
	// a packet again. It is rounded up to 4.096 µs times a power of two. The variable
	// is VERBLINE_ACK_TIMEOUT. The default is 537 ms, so that eight tries outlast a
	// brief outage of a port. On InfiniBand, the default is the subnet manager's value
	// if that is longer.
	AckTimeout time.Duration
	// TOS is the traffic class byte of RDMA packets, by which switches choose their
	// priority. It runs from 0 to 255, and is four times the DSCP plus the ECN bits.
	// The variable is VERBLINE_TOS. The default is the host's class for RDMA, which
	// [Node.Config] shows as 0; see [Config.TOSIsSet].
	TOS *int
	// PeerTimeout is how long an RDMA peer may be unreachable before its connections
	// fail. The variable is VERBLINE_PEER_TIMEOUT, and the default is 30 s.
	PeerTimeout time.Duration
	// Resume says whether an RDMA connection outlives a failure of its adapter or its
	// network. It then pauses, and goes on without losing data: at the same address, on
	// another of the Rails, or over TCP if both ends allow that. The variable is
	// VERBLINE_RESUME, and the default is true.
	Resume *bool
	// Rails lists this host's other ways onto the RDMA network, as interface names,
	// prefixes or addresses. Connections spread over the rails, and move to another
	// when theirs fails. Each end must list its own. With SoftRoCE, each address
	// starts a further software device. The variable is VERBLINE_RAILS. By default a
	// connection uses only the address that was dialled.
	Rails []string
	// ResumePort is the port number, for RDMA and for TCP, at which clients resume the
	// RDMA connections that this Node has accepted. The port is open only while there
	// are such connections, and only on their local addresses. The variable is
	// VERBLINE_RESUME_PORT, and the default is any free port.
	ResumePort int
	// Linger is how long Close waits for delivery while no byte reaches the peer.
	// Close never waits more than twelve times Linger in all. If you set Linger, it
	// also replaces the 50 ms limit of a Close that interrupts a call; see
	// [Conn.Close]. The variable is VERBLINE_LINGER, and the default is 5 s.
	Linger time.Duration

	// EagerLimit is the size of the largest message that is sent in one piece, at
	// least 64 bytes. The variable is VERBLINE_EAGER_LIMIT. The default is 4 KiB in
	// package group, and MaxFragSize on a Channel.
	EagerLimit int
	// MaxFragSize is the size of the fragments into which a larger message is cut,
	// from EagerLimit to 16 MiB. The variable is VERBLINE_MAX_FRAG_SIZE, and the
	// default is 64 KiB.
	MaxFragSize int

	// Quota is the Node's quota group. It is charged for the resources that
	// connections share, and for each connection that has no group of its own. The
	// default is the root of a new tree.
	Quota *quota.Group
	// Limits are set on the Node's quota group, in the format of [quota.ParseLimits].
	// The variable is VERBLINE_LIMITS, which is read only if Quota is nil.
	Limits string

	// Logger receives every [Event], on a goroutine of its own. By default nothing is
	// logged.
	Logger *slog.Logger
}

const (
	ackTimeoutUnit    = 4096 * time.Nanosecond
	defaultAckTimeout = ackTimeoutUnit << 17
	minPiece          = 64
	maxPiece          = 16 << 20
)

// resolve fills in what is not set, and checks the whole.
func (c Config) resolve() (Config, error) {
	var r resolver
	fill(&r, "Paths", "VERBLINE_PATHS", &c.Paths, len(c.Paths) > 0, ParsePaths, checkPaths)
	fill(&r, "SHMUsers", "VERBLINE_SHM_USERS", &c.SHMUsers, c.SHMUsers != nil, parseList, func(names []string) error {
		_, err := sys.LookupUsers(names)
		return err
	})
	fill(&r, "SoftRoCE", "VERBLINE_SOFT_ROCE", &c.SoftRoCE, c.SoftRoCE.IsValid(), parseAddr, checkUnicast)
	fill(&r, "CQSize", "VERBLINE_CQ_SIZE", &c.CQSize, c.CQSize != 0, parseSize, between(1, 1<<24))
	r.optional("RetryCount", "VERBLINE_RETRY_COUNT", &c.RetryCount, 7, 7)
	r.optional("RNRRetryCount", "VERBLINE_RNR_RETRY_COUNT", &c.RNRRetryCount, 7, 7)
	if !c.TOSIsSet() {
		c.TOS = nil
	}
	fill(&r, "TOS", "VERBLINE_TOS", &c.TOS, c.TOS != nil, func(text string) (*int, error) {
		n, err := parseNumber(text)
		return &n, err
	}, func(tos *int) error { return between(0, 255)(*tos) })
	c.Spin = onByDefault(&r, "Spin", "VERBLINE_SPIN", c.Spin)
	c.Resume = onByDefault(&r, "Resume", "VERBLINE_RESUME", c.Resume)
	fill(&r, "IWARP", "VERBLINE_IWARP", &c.IWARP, c.IWARP, parseSwitch, func(bool) error { return nil })
	fill(&r, "FallbackDelay", "VERBLINE_FALLBACK_DELAY", &c.FallbackDelay, c.FallbackDelay != 0, time.ParseDuration, between(time.Millisecond, time.Hour))
	fill(&r, "AckTimeout", "VERBLINE_ACK_TIMEOUT", &c.AckTimeout, c.AckTimeout != 0, time.ParseDuration, between(2*ackTimeoutUnit, ackTimeoutUnit<<31))
	fill(&r, "PeerTimeout", "VERBLINE_PEER_TIMEOUT", &c.PeerTimeout, c.PeerTimeout != 0, time.ParseDuration, between(100*time.Millisecond, 24*time.Hour))
	fill(&r, "Rails", "VERBLINE_RAILS", &c.Rails, c.Rails != nil, parseList, func(entries []string) error {
		_, err := rails.Parse(entries)
		return err
	})
	fill(&r, "ResumePort", "VERBLINE_RESUME_PORT", &c.ResumePort, c.ResumePort != 0, parseNumber, between(0, 65535))
	fill(&r, "Linger", "VERBLINE_LINGER", &c.Linger, c.Linger != 0, time.ParseDuration, between(time.Millisecond, time.Hour))
	eager := fill(&r, "EagerLimit", "VERBLINE_EAGER_LIMIT", &c.EagerLimit, c.EagerLimit != 0, parseSize, between(minPiece, maxPiece))
	fragment := fill(&r, "MaxFragSize", "VERBLINE_MAX_FRAG_SIZE", &c.MaxFragSize, c.MaxFragSize != 0, parseSize, between(minPiece, maxPiece))
	if r.err != nil {
		return c, r.err
	}

	if len(c.Paths) == 0 {
		c.Paths = []Path{PathSHM, PathRDMA, PathTCP}
	}
	c.FallbackDelay = cmp.Or(c.FallbackDelay, 300*time.Millisecond)
	c.CQSize = cmp.Or(c.CQSize, 2047)
	c.AckTimeout = cmp.Or(c.AckTimeout, defaultAckTimeout)
	c.PeerTimeout = cmp.Or(c.PeerTimeout, 30*time.Second)
	c.Linger = cmp.Or(c.Linger, 5*time.Second)
	c.MaxFragSize = cmp.Or(c.MaxFragSize, max(64<<10, c.EagerLimit))
	c.EagerLimit = cmp.Or(c.EagerLimit, min(4<<10, c.MaxFragSize))
	if c.EagerLimit > c.MaxFragSize {
		return c, fmt.Errorf("%s (%d) is above %s (%d)", eager, c.EagerLimit, fragment, c.MaxFragSize)
	}
	return c.clone(), nil
}

// clone returns a copy that shares nothing which its holder could change.
func (c Config) clone() Config {
	c.Paths, c.SHMUsers, c.Rails = slices.Clone(c.Paths), slices.Clone(c.SHMUsers), slices.Clone(c.Rails)
	c.Spin, c.Resume = new(*c.Spin), new(*c.Resume)
	c.RetryCount, c.RNRRetryCount = new(*c.RetryCount), new(*c.RNRRetryCount)
	if c.TOSIsSet() {
		c.TOS = new(*c.TOS)
	} else {
		c.TOS = newUnsetTOS()
	}
	return c
}

// A resolver keeps the first error.
type resolver struct{ err error }

// fill takes a field from its variable unless it is set, and checks it. It
// returns the name of the value's source.
func fill[T any](r *resolver, name, variable string, field *T, set bool, parse func(string) (T, error), check func(T) error) string {
	source := "Config." + name
	var err error
	if !set {
		text := strings.TrimSpace(os.Getenv(variable))
		if text == "" {
			return source
		}
		source = variable
		*field, err = parse(text)
	}
	if err == nil {
		err = check(*field)
	}
	if err != nil && r.err == nil {
		r.err = fmt.Errorf("%s: %w", source, err)
	}
	return source
}

// optional is fill for a number of which 0 is a value like any other.
func (r *resolver) optional(name, variable string, field **int, value, most int) {
	if *field != nil {
		value = **field
	}
	fill(r, name, variable, &value, *field != nil, parseNumber, between(0, most))
	*field = &value
}

func between[T int | time.Duration](least, most T) func(T) error {
	return func(value T) error {
		if value < least || value > most {
			return fmt.Errorf("%v is not between %v and %v", value, least, most)
		}
		return nil
	}
}

func parseNumber(text string) (int, error) {
	base := 10
	digits, hex := strings.CutPrefix(strings.ToLower(text), "0x")
	if hex {
		base = 16
	}
	n, err := strconv.ParseInt(digits, base, 32)
	if err != nil {
		return 0, fmt.Errorf("%q is not a whole number", text)
	}
	return int(n), nil
}

// onByDefault fills a switch that is on unless the program or the variable turns it off.
func onByDefault(r *resolver, field, variable string, given *bool) *bool {
	on := given == nil || *given
	fill(r, field, variable, &on, given != nil, parseSwitch, func(bool) error { return nil })
	return &on
}

func parseSwitch(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "1", "true", "yes", "on":
		return true, nil
	case "0", "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither on nor off", text)
}

func parseSize(text string) (int, error) {
	n, err := units.ParseBytes(text)
	if n != int64(int(n)) {
		return 0, fmt.Errorf("%q is too large", text)
	}
	return int(n), err
}

func parseList(text string) ([]string, error) {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' }), nil
}

func parseAddr(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err != nil {
		return addr, fmt.Errorf("%q is not an IP address such as 127.0.0.2", text)
	}
	return addr, nil
}

func checkUnicast(addr netip.Addr) error {
	if addr.IsUnspecified() || addr.IsMulticast() {
		return fmt.Errorf("%v is not the address of one interface", addr)
	}
	return nil
}
