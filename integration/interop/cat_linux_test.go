package interop

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// catSettings allow no other path. The shorter ACK timer only saves time: a
// loss that no later packet reveals costs one timeout. An emulated guest on a
// busy machine can be silent for long, and slow to drain its last window.
var catSettings = []string{"VERBLINE_PATHS=rdma", "VERBLINE_ACK_TIMEOUT=250ms", "VERBLINE_LINGER=2m", "VERBLINE_PEER_TIMEOUT=2m"}

func streamSize(lossy bool) int {
	switch {
	case os.Getenv("VERBLINE_TEST_LONG") != "":
		return 16 << 20
	case lossy:
		return 512 << 10
	}
	return 2 << 20
}

func noiseFile(t *testing.T, size int, seed byte) (path string, data []byte) {
	path, data = filepath.Join(t.TempDir(), "noise"), make([]byte, size)
	get(rand.NewChaCha8([32]byte{seed}).Read(data))
	check(t, os.WriteFile(path, data, 0o644))
	return path, data
}

func testCat(t *testing.T, g *guest) {
	port := uint16(9000)
	for _, lossy := range []bool{false, true} {
		for _, listener := range []netip.Addr{hostAddr, guestAddr} {
			port++
			name := map[netip.Addr]string{hostAddr: "soft0", guestAddr: "rxe0"}[listener] + " listens"
			if lossy {
				name += " with 2% loss"
			}
			t.Run(name, func(t *testing.T) {
				if lossy {
					g.lose(t, 0.02)
				}
				catBothWays(t, g, netip.AddrPortFrom(listener, port), streamSize(lossy))
			})
		}
	}
}

// catBothWays sends size bytes in each direction at once.
func catBothWays(t *testing.T, g *guest, listener netip.AddrPort, size int) {
	toGuestFile, toGuest := noiseFile(t, size, 1)
	toHostFile, toHost := noiseFile(t, size, 2)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	inGuest := func(flag string) *job {
		j := g.start(t, "%s %s cat %s %v <'%s' | cmp - '%s'", strings.Join(catSettings, " "), command(), flag, listener, toHostFile, toGuestFile)
		context.AfterFunc(j.failed, cancel)
		return j
	}

	var theirs *job
	args := []string{"cat", "--listen", listener.String()}
	if listener.Addr() == guestAddr {
		theirs, args = inGuest("--listen"), []string{"cat", listener.String()}
		theirs.await("listening")
	}
	var received bytes.Buffer
	ours := exec.CommandContext(ctx, command(), args...)
	ours.Env = append(append(os.Environ(), catSettings...), fmt.Sprint("VERBLINE_SOFT_ROCE=", hostAddr))
	ours.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	ours.Stdin, ours.Stdout = bytes.NewReader(toGuest), &received
	stderr := bufio.NewReader(get(ours.StderrPipe()))
	check(t, ours.Start())
	said, _ := stderr.ReadString('\n')
	if theirs == nil && strings.Contains(said, "listening") {
		theirs = inGuest("")
	}
	said += string(get(io.ReadAll(stderr)))
	if err := ours.Wait(); err != nil || !strings.Contains(said, "over rdma (soft0)") {
		t.Fatalf("on the host: %v\n%s", err, said)
	}
	if !bytes.Equal(received.Bytes(), toHost) {
		t.Errorf("the host received %d bytes that differ from the %d sent", received.Len(), size)
	}
	if said := theirs.wait(); !strings.Contains(said, "over rdma (rxe0)") {
		t.Errorf("the guest took another path:\n%s", said)
	}
}
