package selftest

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// Both ends of a test must fit in the usual memlock limit of 8 MiB.
const (
	maxMessage = 1 << 20
	regionSize = 1 << 20
	maxAccess  = 512 << 10
)

// messagesAhead is how many messages may be on their way at once.
const messagesAhead = 32

var errNoAtomics = errors.New("the device at one end has no atomic operations")

// messages sends messages of every size, many at a time, and checks the echo of each.
func (t *trial) messages(ctx context.Context) error {
	return t.withChannel(ctx, bench.Message, maxMessage, func(ch *verbline.Channel) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		data, due := newSequence(), make(chan int, messagesAhead)
		expected := data
		send := func() error {
			defer close(due)
			sizes, out := newSequence(), make([]byte, maxMessage)
			return t.repeat(func() error {
				size := sizes.size(maxMessage) - 1 // an empty message is one too
				select {
				case due <- size:
					return ch.Send(ctx, data.fill(out[:size]))
				case <-ctx.Done():
					return ctx.Err()
				}
			})
		}
		receive := func() error {
			in, want := make([]byte, maxMessage), make([]byte, maxMessage)
			for size := range due {
				got, err := ch.Recv(ctx, in)
				if err == nil {
					err = compare("a message", 0, got, expected.fill(want[:size]))
				}
				if err != nil {
					return err
				}
				t.checked(size)
			}
			return nil
		}
		return duplex(send, receive, func() error { cancel(); return nil })
	})
}

// withRemote calls use with a zeroed Region of the server's.
func (t *trial) withRemote(ctx context.Context, use func(*verbline.Channel, *verbline.Remote) error) error {
	return t.withChannel(ctx, bench.Remote, regionSize, func(ch *verbline.Channel) error {
		handle, err := ch.Recv(ctx, nil)
		if err != nil {
			return err
		}
		remote, err := ch.Attach(ctx, handle)
		if err != nil {
			return err
		}
		return use(ch, remote)
	})
}

// remoteMemory writes and reads parts of the server's Region, and keeps a copy of
// what that should hold. In the end the server says what its own processor sees.
func (t *trial) remoteMemory(ctx context.Context) error {
	local, err := t.Node.NewRegion(maxAccess, verbline.ReadOnly)
	if err != nil {
		return err
	}
	defer local.Close()
	// The adapter uses a Region in place, and any other memory through a copy.
	buffers := [][]byte{local.Bytes(), make([]byte, maxAccess)}
	data, model := newSequence(), make([]byte, regionSize)
	pick := func() (buffer []byte, offset int) {
		size := data.size(maxAccess)
		return buffers[rand.N(2)][rand.N(maxAccess-size+1):][:size], rand.N(regionSize - size + 1)
	}
	return t.withRemote(ctx, func(ch *verbline.Channel, remote *verbline.Remote) error {
		err := t.repeat(func() error {
			out, offset := pick()
			copy(model[offset:], data.fill(out))
			if err := remote.Write(ctx, out, int64(offset)); err != nil {
				return err
			}
			t.checked(len(out))
			in, offset := pick()
			if err := remote.Read(ctx, in, int64(offset)); err != nil {
				return err
			}
			t.checked(len(in))
			return compare("the remote memory", int64(offset), in, model[offset:][:len(in)])
		})
		if err == nil {
			err = ch.Send(ctx, nil)
		}
		if err != nil {
			return err
		}
		got, err := ch.Recv(ctx, nil)
		if want := sha256.Sum256(model); err == nil && string(got) != string(want[:]) {
			return errors.New("damaged data: the server's memory does not hold what was written to it")
		}
		return err
	})
}

// atomics adds to a word and swaps it, and checks the old value that each returns.
func (t *trial) atomics(ctx context.Context) error {
	const offset = 4096 + 8
	err := t.withRemote(ctx, func(_ *verbline.Channel, remote *verbline.Remote) error {
		var word uint64
		expect := func(operation string, next, old uint64, err error) error {
			if err == nil && old != word {
				err = fmt.Errorf("damaged data: %s found %#x, not %#x", operation, old, word)
			}
			if word = next; err == nil {
				t.checked(8)
			}
			return err
		}
		return t.repeat(func() error {
			operand := rand.Uint64()
			old, err := remote.FetchAdd(ctx, offset, operand)
			if err = expect("fetch-add", word+operand, old, err); err != nil {
				return err
			}
			old, err = remote.CompareSwap(ctx, offset, ^word, operand)
			if err = expect("a compare-swap that should not match", word, old, err); err != nil {
				return err
			}
			old, err = remote.CompareSwap(ctx, offset, word, operand)
			return expect("compare-swap", operand, old, err)
		})
	})
	if errors.Is(err, errors.ErrUnsupported) && t.count.Load() == 0 {
		return errNoAtomics
	}
	return err
}
