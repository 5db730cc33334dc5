package channel

import (
	"bytes"
	"errors"
	"io"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/remote"
)

// A courier passes one file within the process.
type courier struct{ file *os.File }

func (c *courier) SendFile(f *os.File) error {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	c.file = os.NewFile(uintptr(fd), "passed")
	return err
}

func (c *courier) ReceiveFile() (*os.File, error) { return c.file, nil }

func TestSocketsCarryFiles(t *testing.T) {
	var stream bytes.Buffer
	c := new(courier)
	maker, errMake := connectSockets(&stream, c, true)
	taker, errTake := connectSockets(&stream, c, false)
	null, errOpen := os.Open(os.DevNull)
	if err := errors.Join(errMake, errTake, errOpen); err != nil {
		t.Fatal(err)
	}
	from, to := maker.(*socketCarrier), taker.(*socketCarrier)
	defer from.Close()
	defer to.Close()
	defer to.release()
	defer null.Close()
	pass := func() error {
		first, _ := os.Open(os.DevNull)
		second, _ := os.Open(os.DevNull)
		from.addFiles([]*os.File{first, second})
		_, err := from.Write([]byte{1})
		if err == nil {
			_, err = io.ReadFull(to, make([]byte, 1))
		}
		return err
	}

	// One descriptor is what arrives at the limit on open files.
	_, _, errWrite := from.WriteMsgUnix([]byte{1}, unix.UnixRights(int(null.Fd())), nil)
	_, errRead := to.Read(make([]byte, 1))
	if err := errors.Join(errWrite, errRead, pass()); err != nil {
		t.Fatal(err)
	}
	for i, want := range []error{errNoFiles, nil, errNoFiles} {
		files, err := to.takeFiles(2)
		if closeFiles(files); !errors.Is(err, want) {
			t.Errorf("take %d gives %v, want %v", i, err, want)
		}
	}

	var err error
	for i := 0; i <= remote.Depth && err == nil; i++ {
		err = pass()
	}
	if !errors.Is(err, syscall.EPROTO) {
		t.Errorf("files that nobody takes give %v", err)
	}
}

func TestSocketOfAnotherKindIsRefused(t *testing.T) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	c := &courier{os.NewFile(uintptr(fd), "datagram")}
	if _, err := connectSockets(bytes.NewBuffer([]byte{1}), c, false); !errors.Is(err, syscall.EPROTO) {
		t.Errorf("got %v", err)
	}
}
