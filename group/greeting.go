package group

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"
)

const (
	magic      = "VLGR"
	version    = 1
	helloBytes = 36

	// greetTimeout bounds what a stranger, or a rank that stops halfway, can hold.
	greetTimeout = 30 * time.Second
)

// The listener's verdicts on a dialer.
const (
	welcome byte = iota
	wrongToken
	unwanted
)

var (
	errStranger = errors.New("the peer is not a rank of a Verbline group")
	errToken    = errors.New("the peer has another job's token; VERBLINE_GROUP_TOKEN must be the same at every rank")
	errUnwanted = errors.New("another process has this rank already")
)

// A hello opens each direction of a connection between ranks.
type hello struct {
	size, rank uint32
	nonce      [16]byte
}

func (h hello) encode() []byte {
	b := append([]byte(magic), version, 0, 0, 0, 0, 0, 0, 0)
	b = binary.LittleEndian.AppendUint32(b, h.size)
	b = binary.LittleEndian.AppendUint32(b, h.rank)
	return append(b, h.nonce[:]...)
}

// readHello also returns the bytes, which the proofs cover. A peer of a later
// version speaks this one to us, and has feature bits that we ignore.
func readHello(r io.Reader) (hello, []byte, error) {
	b := make([]byte, helloBytes)
	if _, err := io.ReadFull(r, b[:len(magic)]); err != nil {
		return hello{}, nil, err
	}
	if string(b[:len(magic)]) != magic {
		return hello{}, nil, errStranger
	}
	if _, err := io.ReadFull(r, b[len(magic):]); err != nil {
		return hello{}, nil, err
	}
	h := hello{binary.LittleEndian.Uint32(b[12:]), binary.LittleEndian.Uint32(b[16:]), [16]byte(b[20:])}
	if b[4] < version || h.rank >= h.size {
		return hello{}, nil, errStranger
	}
	return h, b, nil
}

// credentials let a rank prove that it belongs to the job. The secret never travels.
type credentials struct {
	rank, size int
	secret     []byte
}

func (b credentials) hello() []byte {
	h := hello{size: uint32(b.size), rank: uint32(b.rank)}
	rand.Read(h.nonce[:])
	return h.encode()
}

// sign returns the keyed hash of parts.
func sign(secret []byte, parts ...[]byte) []byte {
	mac := hmac.New(sha256.New, secret)
	for _, part := range parts {
		mac.Write(part)
	}
	return mac.Sum(nil)
}

func (b credentials) checkSize(peer hello) error {
	if peer.size != uint32(b.size) {
		return fmt.Errorf("rank %d is in a group of %d, and rank %d in a group of %d; WORLD_SIZE must be the same at every rank",
			peer.rank, peer.size, b.rank, b.size)
	}
	return nil
}

// greet is the dialer's half of the greeting.
func (b credentials) greet(conn io.ReadWriter, rank int) error {
	mine := b.hello()
	if _, err := conn.Write(mine); err != nil {
		return err
	}
	peer, theirs, err := readHello(conn)
	if err != nil {
		return err
	}
	if err := b.checkSize(peer); err != nil {
		return err
	}
	if peer.rank != uint32(rank) {
		return fmt.Errorf("rank %d answered in place of rank %d", peer.rank, rank)
	}
	if _, err := conn.Write(sign(b.secret, []byte("dial"), mine, theirs)); err != nil {
		return err
	}
	verdict := make([]byte, 1+sha256.Size)
	switch _, err := io.ReadFull(conn, verdict); {
	case err != nil:
		return err
	case !hmac.Equal(verdict[1:], sign(b.secret, []byte("listen"), mine, theirs, verdict[:1])):
		return errToken
	case verdict[0] != welcome:
		return errUnwanted
	}
	return nil
}

// answer is the listener's half. Once the peer has proved its rank, and before
// it hears the verdict, admit decides on it.
func (b credentials) answer(conn io.ReadWriter, admit func(rank int) bool) error {
	peer, theirs, err := readHello(conn)
	if err != nil {
		return err
	}
	mine := b.hello()
	if _, err := conn.Write(mine); err != nil {
		return err
	}
	if err := b.checkSize(peer); err != nil {
		return err
	}
	proof := make([]byte, sha256.Size)
	if _, err := io.ReadFull(conn, proof); err != nil {
		return err
	}
	if !hmac.Equal(proof, sign(b.secret, []byte("dial"), theirs, mine)) {
		// No proof in return: a stranger could test guesses against it.
		_, _ = conn.Write(append([]byte{wrongToken}, make([]byte, sha256.Size)...))
		return errToken
	}
	verdict, refusal := []byte{welcome}, error(nil)
	if int(peer.rank) == b.rank || !admit(int(peer.rank)) {
		verdict[0], refusal = unwanted, fmt.Errorf("a second process claims rank %d", peer.rank)
	}
	_, err = conn.Write(append(verdict, sign(b.secret, []byte("listen"), theirs, mine, verdict)...))
	return errors.Join(refusal, err)
}

// within runs a greeting on conn, and closes conn if that fails, takes too long
// or outlasts ctx.
func within(ctx context.Context, conn net.Conn, greeting func() error) error {
	ctx, cancel := context.WithTimeout(ctx, greetTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := greeting()
	if !stop() {
		return fmt.Errorf("no greeting from %v: %w", conn.RemoteAddr(), ctx.Err())
	}
	if err != nil {
		conn.Close()
	}
	return err
}

// serve accepts until ctx ends, and then closes the listener. Each connection
// gets a goroutine of workers, up to limit at once.
func serve(ctx context.Context, listener net.Listener, workers *sync.WaitGroup, limit int, handle func(net.Conn)) {
	workers.Go(func() {
		<-ctx.Done()
		listener.Close()
	})
	workers.Go(func() {
		busy := make(chan struct{}, limit)
		for ctx.Err() == nil {
			conn, err := listener.Accept()
			if err != nil {
				pause(ctx, 50*time.Millisecond) // out of descriptors, perhaps
				continue
			}
			select {
			case busy <- struct{}{}:
				workers.Go(func() {
					handle(conn)
					<-busy
				})
			default:
				conn.Close()
			}
		}
	})
}

// pause reports whether d has passed before the end of ctx.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
