package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/testkit/child"
)

// openTerminal returns a pseudo-terminal, and the end that its user has.
func openTerminal(t *testing.T) (tty, user *os.File) {
	t.Helper()
	t.Setenv("TERM", "xterm")
	t.Setenv("NO_COLOR", "")
	user, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	t.Cleanup(func() { _ = user.Close() })
	must(t, unix.IoctlSetPointerInt(int(user.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(user.Fd()), unix.TIOCGPTN)
	must(t, err)
	tty, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	t.Cleanup(func() { _ = tty.Close() })
	return tty, user
}

func TestColourOnlyOnATerminalThatWantsIt(t *testing.T) {
	tty, _ := openTerminal(t)
	if !paletteFor(tty) || !paletteFor(&pipeWatcher{Writer: tty}) {
		t.Error("no colour on a terminal")
	}
	if paletteFor(io.Discard) {
		t.Error("colour elsewhere")
	}
	for name, value := range map[string]string{"NO_COLOR": "1", "TERM": "dumb"} {
		t.Run(name, func(t *testing.T) {
			if t.Setenv(name, value); paletteFor(tty) {
				t.Errorf("colour with %s=%s", name, value)
			}
		})
	}
}

// The listener's input is a terminal on which nobody types, as when a user
// receives a file.
func TestCatOnATerminalShowsProgressAndEndsWithItsPeer(t *testing.T) {
	tty, user := openTerminal(t)
	status := make(chan int, 1)
	go func() { status <- run(t.Context(), []string{"cat", "--listen", "127.0.0.1:0"}, tty, io.Discard, tty) }()
	screen := bufio.NewReader(user)
	conn, err := net.Dial("tcp", strings.Fields((&child.Output{Reader: screen}).Await(t, "listening on "))[0])
	must(t, err)
	defer conn.Close()
	_, err = conn.Write(make([]byte, 2048))
	must(t, err)
	for shown := ""; !strings.Contains(shown, "received 2 KiB"); {
		shown, err = screen.ReadString('\x1b')
		must(t, err)
	}
	must(t, conn.(*net.TCPConn).CloseWrite())
	if got := <-status; got != 0 {
		t.Errorf("status %d", got)
	}
}
