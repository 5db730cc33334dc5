package channel

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
)

// A tape is a link that plays back what is committed to it, and then ends.
type tape struct {
	link.Link        // the methods that Messages must not call
	rooms     []byte // the most that each Reserve offers, in turn; then all it is asked
	loan      []byte
	commits   [][]byte
}

func (l *tape) Bind(link.Owner)                      {}
func (l *tape) Accepted() bool                       { return true }
func (l *tape) Fill(room, p []byte) int              { return copy(room, p) }
func (l *tape) Put(link.Framing, []byte) bool        { return false }
func (l *tape) Get(link.Framing, []byte) (int, bool) { return 0, false }

func (l *tape) Reserve(want int) ([]byte, error) {
	if len(l.rooms) > 0 {
		want, l.rooms = min(want, 1+int(l.rooms[0])), l.rooms[1:]
	}
	l.loan = bytes.Repeat([]byte{0xee}, want)
	return l.loan, nil
}

func (l *tape) Commit(n int, _ bool) error {
	if n > 0 {
		l.commits = append(l.commits, l.loan[:n:n])
	}
	return nil
}

func (l *tape) Peek() ([]byte, error) {
	if len(l.commits) == 0 {
		return nil, io.EOF
	}
	return l.commits[0], nil
}

func (l *tape) Release(n int) {
	if l.commits[0] = l.commits[0][n:]; len(l.commits[0]) == 0 {
		l.commits = l.commits[1:]
	}
}

func onTape(l *tape, maxSize, fragment int) *Messages {
	m := new(Messages)
	m.init(stream.New(l, stream.Config{Linger: 5 * time.Second}), maxSize, &Config{EagerLimit: fragment, MaxFragSize: fragment})
	return m
}

func unhex(t testing.TB, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestGoldenRecords(t *testing.T) {
	l := &tape{rooms: []byte{2}}
	m := onTape(l, 100, 4)
	for _, message := range []string{"", "abcd", "abcdef"} {
		if err := m.Send(t.Context(), []byte(message)); err != nil {
			t.Fatal(err)
		}
	}
	want := unhex(t, `000000 0100000000000000
		0104000000000000 61626364
		0206000000000000 0304000000000000 61626364 0302000000000000 6566`)
	if got := bytes.Join(l.commits, nil); !bytes.Equal(got, want) {
		t.Errorf("got  %x\nwant %x", got, want)
	}
}

func TestBadRecords(t *testing.T) {
	for name, records := range map[string]string{
		"unknown kind":          "0900000000000000",
		"cut header":            "010000",
		"longer than its bytes": "0105000000000000 6162",
		"above the maximum":     "0109000000000000 616263646566676869",
		"begins too large":      "0209000000000000",
		"begins empty":          "0200000000000000",
		"piece of nothing":      "0301000000000000 61",
		"piece too long":        "0202000000000000 0303000000000000 616263",
		"piece without bytes":   "0204000000000000 0303000000000000 61",
		"empty piece":           "0202000000000000 0300000000000000",
	} {
		m := onTape(&tape{commits: [][]byte{unhex(t, records), unhex(t, "0100000000000000")}}, 8, 8)
		for range 2 {
			if got, err := m.Recv(t.Context(), nil); !errors.Is(err, syscall.EPROTO) {
				t.Errorf("%s: got %q, %v", name, got, err)
			}
		}
	}
}

// ending is a context that ends at a given check.
type ending struct {
	context.Context
	checks int
}

func (e *ending) Err() error {
	if e.checks--; e.checks < 0 {
		return context.Canceled
	}
	return nil
}

func TestClaimedLengthCostsLittle(t *testing.T) {
	m := onTape(&tape{commits: [][]byte{unhex(t, "0200000040000000 0301000000000000 61")}}, 1<<30, 8)
	if _, err := m.Recv(&ending{t.Context(), 4}, nil); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	if m.total != 1<<30 || len(m.part) != 1 || cap(m.part) > firstGuess {
		t.Errorf("%d bytes of a claimed %d cost %d", len(m.part), m.total, cap(m.part))
	}
}

// FuzzRecords plays a peer's bytes, cut into commits at each 0xff.
func FuzzRecords(f *testing.F) {
	f.Add(unhex(f, "00 0102000000000000 6162 ff 0203000000000000 0301000000000000 61 ff 0302000000000000 6263"))
	f.Fuzz(func(t *testing.T, input []byte) {
		l := new(tape)
		for commit := range bytes.SplitSeq(input, []byte{0xff}) {
			if len(commit) > 0 {
				l.commits = append(l.commits, commit)
			}
		}
		m, delivered := onTape(l, 64, 8), 0
		for {
			message, loan, err := m.Borrow(t.Context())
			if err != nil {
				if !errors.Is(err, io.EOF) && !errors.Is(err, syscall.EPROTO) {
					t.Fatal(err)
				}
				return
			}
			if delivered += headerSize + len(message); len(message) > 64 || delivered > len(input) {
				t.Fatalf("a message of %d bytes, and %d in all, out of %d", len(message), delivered, len(input))
			}
			m.Release(loan)
		}
	})
}

// FuzzRoundTrip sends through any pattern of short room and cancelled calls.
func FuzzRoundTrip(f *testing.F) {
	f.Add([]byte{0, 6, 7, 8, 14, 15, 16, 17, 30, 3, 3, 40}, []byte{0, 1, 200, 8, 16, 0, 17, 255, 33, 99}, false)
	f.Add([]byte{20, 20, 7, 7, 20, 16}, []byte{131, 5, 77, 250, 0, 19}, true)
	f.Fuzz(func(t *testing.T, rooms, sizes []byte, merged bool) {
		l := &tape{rooms: rooms}
		m := onTape(l, 255, 16)
		var sent [][]byte
		for i, size := range sizes {
			message := make([]byte, size)
			for j := range message {
				message[j] = byte(i + j)
			}
			if m.Send(&ending{t.Context(), int(size) % 23}, message) == nil {
				sent = append(sent, message)
			}
		}
		if merged && len(l.commits) > 0 {
			l.commits = [][]byte{bytes.Join(l.commits, nil)}
		}
		for turn := 0; ; turn++ {
			got, err := m.Recv(&ending{t.Context(), 2 + turn%5}, make([]byte, turn%3*100))
			switch {
			case errors.Is(err, context.Canceled):
			case errors.Is(err, io.EOF) && len(sent) == 0:
				return
			case err != nil || len(sent) == 0 || !bytes.Equal(got, sent[0]):
				t.Fatalf("got %x, %v; still to come: %x", got, err, sent)
			default:
				sent = sent[1:]
			}
		}
	})
}

func TestEagerLimitCutsSendButNotAReservation(t *testing.T) {
	l, m := new(tape), new(Messages)
	m.init(stream.New(l, stream.Config{}), 100, &Config{EagerLimit: 2, MaxFragSize: 50})
	errSend := m.Send(t.Context(), []byte("abc"))
	room, loan, err := m.Reserve(t.Context(), 3)
	if err := errors.Join(errSend, err, m.Commit(t.Context(), loan, room, copy(room, "def"))); err != nil {
		t.Fatal(err)
	}
	want := unhex(t, "0203000000000000 0303000000000000 616263  0103000000000000 646566")
	if got := bytes.Join(l.commits, nil); !bytes.Equal(got, want) {
		t.Errorf("got  %x\nwant %x", got, want)
	}
}
