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

// Config holds a Node's settings. A field that is set wins; one that is not
// comes from the variable named beside it, or else has its default. A bad value
// is an error that names the field or the variable.
type Config struct {
	// Paths are the allowed paths, in order of preference. Without PathTCP there
	// is no fallback. VERBLINE_PATHS; the default is shm, rdma, tcp.
	Paths []Path
	// FallbackDelay is how long a dial waits for an answer on a fast path when
	// another path can follow. Later dials do not wait for a peer that has let it
	// pass, until a probe in the background finds the peer answering.
	// VERBLINE_FALLBACK_DELAY; the default is 300 ms.
	FallbackDelay time.Duration
	// SHMUsers are the other users, by name or number, with whom memory may be
	// shared. Both ends must list each other. VERBLINE_SHM_USERS.
	SHMUsers []string
	// Spin says whether a goroutine that waits for a fast path may poll before it
	// parks. Without that, a message costs a wake-up, as on a socket, and no CPU
	// time goes to waiting. The policy is the process's, so nothing in the process
	// polls while a Node with Spin false is open. VERBLINE_SPIN; the default is on.
	Spin *bool

	// SoftRoCE is an address of this host on which to run the software RoCEv2
	// device, in place of the kernel's devices. It is slower than TCP, and
	// meant for development and tests. VERBLINE_SOFT_ROCE.
	SoftRoCE netip.Addr
	// IWARP allows iWARP devices although TCP is allowed too. iWARP shares its ports
	// with TCP, so every host needs iwpmd, and a dial to a host without it sends a
	// handshake into the TCP server. Paths without PathTCP always allow iWARP.
	// VERBLINE_IWARP; the default is false.
	IWARP bool
	// CQSize is the number of entries in a new completion queue.
	// VERBLINE_CQ_SIZE; the default is 2047, since adapters add one entry and
	// round up to a power of two. More than a device allows means its maximum.
	CQSize int
	// RetryCount is how often the adapter sends a packet again before the
	// connection fails, from 0 to 7. The dialer's value governs both ends.
	// VERBLINE_RETRY_COUNT; the default is 7.
	RetryCount *int
	// RNRRetryCount is the same for a peer that is not ready to receive, and 7
	// means for ever. VERBLINE_RNR_RETRY_COUNT; the default is 7.
	RNRRetryCount *int
	// AckTimeout is how long the adapter waits before it sends again. Adapters
	// count in steps of 4.096 µs × 2ⁿ. VERBLINE_ACK_TIMEOUT; the default is
	// 537 ms, so that eight tries outlast a port flap, or on InfiniBand the subnet
	// manager's value if that is longer.
	AckTimeout time.Duration
	// TOS is the traffic class byte of RDMA packets, from 0 to 255: four times
	// the DSCP, plus the ECN bits. VERBLINE_TOS; the default is the host's class for
	// RDMA, which [Node.Config] shows as 0. See [Config.TOSIsSet].
	TOS *int
	// PeerTimeout is how long an RDMA peer may be silent before its connection
	// fails. VERBLINE_PEER_TIMEOUT; the default is 30 s.
	PeerTimeout time.Duration
	// NoResume makes a connection fail with its RDMA queue pair. By default it
	// pauses and goes on with another: on the same address, on another rail, or over
	// TCP if both ends allow that. VERBLINE_RESUME=off sets it.
	NoResume bool
	// Rails are the interfaces, prefixes and addresses of this host to which RDMA
	// connections may move, and over which they spread. Both ends must list theirs.
	// With SoftRoCE, each address starts a further software device. VERBLINE_RAILS;
	// by default only the dialled address is used.
	Rails []string
	// ResumePort is the port, for RDMA and for TCP, on which a Node takes the resumes
	// of the RDMA connections that it has accepted. It is open only while there are
	// any, on their local addresses. VERBLINE_RESUME_PORT; the default is a free one.
	ResumePort int
	// Linger is how long Close waits for delivery while no byte reaches the peer.
	// Twelve times Linger bounds the whole wait. VERBLINE_LINGER; the default is
	// 5 s. A Linger that is set also holds for a Close that cancels a call; see [Conn.Close].
	Linger time.Duration

	// EagerLimit is the largest message that is sent in one piece, at least 64
	// bytes. VERBLINE_EAGER_LIMIT; the default is 4 KiB for a group. Unless it is
	// set, a Channel sends up to MaxFragSize in one piece.
	EagerLimit int
	// MaxFragSize is the size of the pieces of a larger message, from
	// EagerLimit to 16 MiB. VERBLINE_MAX_FRAG_SIZE; the default is 64 KiB.
	MaxFragSize int

	// Quota is the group that pays for what the Node's tenants share, and for
	// connections that are given no other. The default is a new root.
	Quota *quota.Group
	// Limits are set on that group, in the format of [quota.ParseLimits].
	// VERBLINE_LIMITS, which applies only where Quota is nil.
	Limits string

	// Logger receives every [Event], on a goroutine of its own. The default is silence.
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
	spin := c.Spin == nil || *c.Spin
	fill(&r, "Spin", "VERBLINE_SPIN", &spin, c.Spin != nil, parseSwitch, func(bool) error { return nil })
	c.Spin = &spin
	fill(&r, "IWARP", "VERBLINE_IWARP", &c.IWARP, c.IWARP, parseSwitch, func(bool) error { return nil })
	fill(&r, "FallbackDelay", "VERBLINE_FALLBACK_DELAY", &c.FallbackDelay, c.FallbackDelay != 0, time.ParseDuration, between(time.Millisecond, time.Hour))
	fill(&r, "AckTimeout", "VERBLINE_ACK_TIMEOUT", &c.AckTimeout, c.AckTimeout != 0, time.ParseDuration, between(2*ackTimeoutUnit, ackTimeoutUnit<<31))
	fill(&r, "PeerTimeout", "VERBLINE_PEER_TIMEOUT", &c.PeerTimeout, c.PeerTimeout != 0, time.ParseDuration, between(100*time.Millisecond, 24*time.Hour))
	fill(&r, "NoResume", "VERBLINE_RESUME", &c.NoResume, c.NoResume, func(text string) (bool, error) {
		on, err := parseSwitch(text)
		return !on, err
	}, func(bool) error { return nil })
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
	c.Spin, c.RetryCount, c.RNRRetryCount = new(*c.Spin), new(*c.RetryCount), new(*c.RNRRetryCount)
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

func parseSwitch(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "1", "true", "yes", "on":
		return true, nil
	case "0", "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither 1 nor 0", text)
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
