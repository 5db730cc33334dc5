package lease

import (
	"encoding/binary"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/quota"
)

// growth is how many bytes of shared words get their pages at a time.
const growth = 64 << 10

// A sharedFence is words that the holder's Gate maps too, and a socket that the
// Gate holds open for as long as it can touch any lease. The socket is apart from
// the channel's, since a holder that is paused in the middle of a copy outlasts the
// channel: only its answer or its death makes the range safe.
type sharedFence struct {
	words   *pool.Segment
	socket  *os.File
	payer   *quota.Group
	charges []*quota.Charge // one for each growth
}

// NewShared returns a Table for a holder on this host, and the files that the
// holder passes to OpenGate. The caller closes those.
func NewShared(payer *quota.Group) (*Table, []*os.File, error) {
	var file *os.File
	words, err := mapWords(func() (words *pool.Segment, err error) {
		words, file, err = pool.Create("verbline-leases", wordsSize, 0)
		return words, err
	})
	if err != nil {
		return nil, nil, err
	}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, errors.Join(os.NewSyscallError("socketpair", err), words.Close(), file.Close())
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "leases"), os.NewFile(uintptr(fds[1]), "leases")
	t := &Table{fence: &sharedFence{words: words, socket: ours, payer: payer}}
	go t.readConfirmations(ours)
	return t, []*os.File{file, theirs}, nil
}

// readConfirmations ends when the Gate has gone, or the Table has been freed.
func (t *Table) readConfirmations(socket io.Reader) {
	for id := make([]byte, wordSize); ; {
		if _, err := io.ReadFull(socket, id); err != nil {
			t.CutOff()
			return
		}
		t.Confirm(ID(binary.LittleEndian.Uint64(id)))
	}
}

func (f *sharedFence) open(id ID) error {
	if used := len(f.charges) * growth; id.slot()*wordSize >= used {
		charge, err := f.payer.Charge("shm", quota.SharedBytes, growth)
		if err == nil {
			err = sys.Spend(sys.Cost{Memory: growth}, func() error { return pool.Populate(f.words.Bytes()[used:][:growth]) })
		}
		if err != nil {
			charge.Release()
			return err
		}
		f.charges = append(f.charges, charge)
	}
	id.word(f.words.Bytes()).Store(id.generation())
	return nil
}

func (f *sharedFence) shut(id ID)            { id.word(f.words.Bytes()).Or(endedMark) }
func (f *sharedFence) idle(id ID) bool       { return id.word(f.words.Bytes()).Load()&countMask == 0 }
func (f *sharedFence) outlivesChannel() bool { return true }

func (f *sharedFence) free() {
	_, _ = f.socket.Close(), f.words.Close()
	for _, charge := range f.charges {
		charge.Release()
	}
}

// OpenGate returns the Gate of the Table whose files these are. It takes them over.
func OpenGate(words, socket *os.File) (*Gate, error) {
	defer words.Close()
	segment, err := mapWords(func() (*pool.Segment, error) { return pool.Attach(words, wordsSize) })
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	g := &Gate{words: segment, shared: true, freed: func() { _ = socket.Close() }}
	g.confirm = func(id ID) {
		// An owner that has gone needs no answer. A full socket delays the answer.
		message := binary.LittleEndian.AppendUint64(nil, uint64(id))
		go func() { _ = sys.Send(socket, message) }()
	}
	g.holds.Store(1)
	return g, nil
}
