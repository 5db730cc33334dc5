package channel

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
)

const (
	helloMagic   = "VLCH"
	helloVersion = 1
	helloSize    = 32

	// maxAcceptPause bounds the time between two looks at a link that waits to be accepted.
	maxAcceptPause = 100 * time.Millisecond
)

// The bits of hello.flags. Unknown ones are ignored.
const (
	flagBare    = 1 << iota // this end holds the link that identity names
	flagRequire             // this end refuses framed mode
	flagGoodbye             // on shm, Close sends a frameClose
	flagLeases
	flagLoans

	// features are the flags that take effect if both ends set them.
	features = flagGoodbye | flagLeases | flagLoans
)

// ErrNotDirect is the error of a handshake that could not have the direct mode
// which one end requires.
var ErrNotDirect = errors.New("direct mode is required, but the two ends do not hold the same bare shm or rdma connection")

// A hello is what each end says first.
type hello struct {
	flags    uint8
	maxSize  uint64
	identity uint64
	nonce    uint64 // tells the ends apart
}

func (h hello) encode() []byte {
	b := append([]byte(helloMagic), helloVersion, h.flags, 0, 0)
	return appendWords(b, h.maxSize, h.identity, h.nonce)
}

// readHello reads no byte beyond the hello. A later release may add bytes,
// which are skipped, and then speaks the lower of the two versions.
func readHello(r io.Reader) (hello, error) {
	var b [helloSize]byte
	magic, rest := b[:len(helloMagic)], b[len(helloMagic):]
	if _, err := io.ReadFull(r, magic); err != nil {
		return hello{}, handshakeEOF(err)
	}
	if string(magic) != helloMagic {
		return hello{}, protocolError("it began with %q; both ends must call NewChannel at the same point of the stream", magic)
	}
	if _, err := io.ReadFull(r, rest); err != nil {
		return hello{}, handshakeEOF(err)
	}
	if _, err := io.CopyN(io.Discard, r, int64(binary.LittleEndian.Uint16(b[6:]))); err != nil {
		return hello{}, handshakeEOF(err)
	}
	h := hello{flags: b[5], maxSize: word(b[:], 1), identity: word(b[:], 2), nonce: word(b[:], 3)}
	if b[4] == 0 || h.maxSize == 0 {
		return hello{}, protocolError("its hello has version %d and maximum size %d", b[4], h.maxSize)
	}
	return h, nil
}

func handshakeEOF(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("the peer closed the connection; both ends must call NewChannel: %w", io.ErrUnexpectedEOF)
	}
	return err
}

// terms are the outcome of a handshake.
type terms struct {
	maxSize          int
	features         uint8
	nonce, peerNonce uint64
	fabric           link.Fabric // on rdma
	files            fileCarrier // on shm
	side             carrier     // in direct mode, what carries the mux; otherwise nil
}

// handshake closes conn if ctx ends first: a deadline would spoil TLS for good
// anyway, and not every net.Conn has working ones.
func handshake(ctx context.Context, conn net.Conn, cfg *Config) (terms, error) {
	if err := ctx.Err(); err != nil {
		return terms{}, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	agreed, err := negotiate(conn, cfg)
	if !stop() {
		if agreed.side != nil {
			_ = agreed.side.Close()
		}
		return terms{}, ctx.Err()
	}
	_ = conn.SetDeadline(time.Time{}) // it fails only where there are none to clear
	return agreed, err
}

func negotiate(conn net.Conn, cfg *Config) (terms, error) {
	var nonce [8]byte
	_, _ = rand.Read(nonce[:]) // never fails
	ours := hello{flags: features, maxSize: uint64(cfg.MaxMessageSize), nonce: word(nonce[:], 0)}
	if cfg.RequireDirect {
		ours.flags |= flagRequire
	}
	theirs, err := exchange(conn, cfg.Bare, &ours)
	if err != nil {
		return terms{}, err
	}
	if theirs.nonce == ours.nonce {
		return terms{}, protocolError("it echoes what it is sent")
	}
	agreed := terms{maxSize: int(min(ours.maxSize, theirs.maxSize)), features: theirs.flags & features, nonce: ours.nonce, peerNonce: theirs.nonce}
	if ours.flags&theirs.flags&flagBare == 0 || ours.identity != theirs.identity {
		if (ours.flags|theirs.flags)&flagRequire != 0 {
			return terms{}, fmt.Errorf("%w: %s", ErrNotDirect, whyFramed(conn, cfg, ours, theirs))
		}
		return agreed, nil
	}
	if info := cfg.Bare.Info(); info.Fabric != nil {
		agreed.fabric = cfg.Bare.KeepLink().Fabric
		agreed.side = newFabricCarrier(agreed.fabric)
		if (ours.flags|theirs.flags)&flagRequire != 0 && info.StayDirect != nil {
			info.StayDirect()
		}
	} else {
		agreed.files, err = connectSockets(conn, info.Files, ours.nonce > theirs.nonce)
		agreed.side = agreed.files
	}
	return agreed, err
}

// attachesMemory reports whether a link can carry a direct Channel.
func attachesMemory(info link.Info) bool { return info.Fabric != nil || info.Files != nil }

// nameLink adds the identity of a bare link to the hello. A connection that has not been
// accepted may yet dial again, so it first waits for that, or for the peer's hello.
func (h *hello) nameLink(bare *stream.Conn, greeted <-chan struct{}) {
	for pause, waiting := time.Millisecond, true; waiting && !bare.Accepted(); pause = min(2*pause, maxAcceptPause) {
		select {
		case <-greeted:
			waiting = false
		case <-time.After(pause):
		}
	}
	if info := bare.Info(); attachesMemory(info) {
		h.flags, h.identity = h.flags|flagBare, info.Identity
	}
}

// exchange completes ours, and writes it while it reads, since conn may have no buffer.
func exchange(conn net.Conn, bare *stream.Conn, ours *hello) (hello, error) {
	written, greeted := make(chan error, 1), make(chan struct{})
	go func() {
		if bare != nil {
			ours.nameLink(bare, greeted)
		}
		_, err := conn.Write(ours.encode())
		written <- err
	}()
	theirs, err := readHello(conn)
	if close(greeted); err != nil {
		_ = conn.Close()
		<-written
		return hello{}, err
	}
	return theirs, <-written
}

func whyFramed(conn net.Conn, cfg *Config, ours, theirs hello) string {
	switch {
	case ours.flags&flagBare == 0 && cfg.Bare != nil:
		return "the connection's RDMA protocol has no one-sided access"
	case ours.flags&flagBare == 0:
		return fmt.Sprintf("this end has a %T", conn)
	case theirs.flags&flagBare == 0:
		return "the peer's end is wrapped, or on another path"
	}
	return "something relays the bytes between two connections"
}
