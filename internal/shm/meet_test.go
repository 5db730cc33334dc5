//go:build linux

package shm

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
)

// These bytes and numbers are wire version 1. Later releases must still talk to it.
func TestWireVersion1(t *testing.T) {
	hello := greeting{identity: 0x0102030405060708, from: netip.MustParseAddrPort("127.0.0.1:0"), to: netip.MustParseAddrPort("[2001:db8::7]:9000")}
	const golden = "564c534d01000000" + "0807060504030201" + "00000000000000000000ffff7f000001" + "0000" +
		"20010db8000000000000000000000007" + "2823" + "000000000000000000000000"
	if got := hex.EncodeToString(hello.encode()); got != golden {
		t.Errorf("greeting %s", got)
	}
	later := [greetingSize]byte(hello.encode())
	later[4], later[6], later[60] = 2, 0xfe, 0xff
	if got, err := parseGreeting(&later); got != hello || err != nil {
		t.Errorf("a later version's greeting reads as %v, %v", got, err)
	}
	if got := hex.EncodeToString(answer{verdict: refusedQuota, port: 1025}.encode()); got != "564c534d010000000300010400000000" {
		t.Errorf("answer %s", got)
	}
	for got, want := range map[uint64]uint64{
		header(0, kindData, 64):      0x8000000000000040,
		header(80, kindWrap, 0):      0x8000000510000000,
		header(1<<35, kindSwitch, 2): 0x8000000020000002,
		header(1<<34, kindEnd, 0):    0xc000000030000000,
	} {
		if got != want {
			t.Errorf("header %#x, want %#x", got, want)
		}
	}
	a, _ := newRig(t).pair(t)
	var offsets [2][basicTiers]int
	for i, lane := range []lane{a.inner.send.lane, a.inner.recv.lane} {
		for tier := range basicTiers {
			offsets[i][tier] = ringOffset(tier, i)
		}
		mem := a.inner.segment.Bytes()
		if lane.consumed != pool.Word64(mem, 384*i) || lane.reader != pool.Word32(mem, 384*i+128) || lane.writer != pool.Word32(mem, 384*i+256) {
			t.Errorf("the words of lane %d have moved", i)
		}
	}
	if size := segmentSize(basicTiers); size != 0x250000 || offsets != [2][basicTiers]int{{0x1000, 0x10000, 0x50000}, {0x5000, 0x30000, 0x150000}} {
		t.Errorf("segment of %#x bytes with rings at %#x", size, offsets)
	}
	for address, want := range map[Address]string{
		{TCP: netip.MustParseAddrPort("127.0.0.1:80")}:          "@verbline/tcp/127.0.0.1:80",
		{TCP: netip.MustParseAddrPort("[::]:80")}:               "@verbline/tcp/*:80",
		{TCP: netip.MustParseAddrPort("[::]:80"), V6Only: true}: "@verbline/tcp/[::]:80",
		{Unix: "/run/a.sock"}:                                   "/run/a.sock.verbline",
		{Unix: "@abc"}:                                          "@verbline/unix/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
	} {
		if got := address.name(); got != want {
			t.Errorf("name %q, want %q", got, want)
		}
	}
}

func TestWireOfTheExtendedFeature(t *testing.T) {
	a, _ := newRig(t).pair(t)
	mem := a.inner.segment.Bytes()
	hello := hex.EncodeToString(greeting{extended: true, zone: 7, reuse: true}.encode())
	got := fmt.Sprintf("%s %s %x %x %x %x %x %x %x %x", hello[:16], hello[104:114], answer{port: 1025, extended: true}.encode(),
		siblingMessage(magicJoin, true)[:6], siblingMessage(magicHandOver, false)[:6], header(0, kindOpen, 1), header(0, kindLast, 1),
		segmentSize(extendedTiers), ringOffset(3, 1), pool.Word32(mem, 768).Load()&0xffff)
	const want = "564c534d01000100 0700000001 564c534d010001000000010400000000 564c534a0100 564c53480000 8000000040000001 8000000050000001 2c50000 350000 6"
	mustWrite(t, a, []byte("abc"))
	if got != want || pool.Word64(mem, 1024).Load() != 3 || unsafe.Pointer(a.inner.recv.read) != unsafe.Pointer(&mem[1408]) || a.inner.recv.readBuffer != pool.Word32(mem, 392) {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	words := reuseWords{pool.Word32(mem, 768), pool.Word64(mem, 768), pool.Word32(mem, 776), pool.Word32(mem, 780), pool.Word64(mem, 784)}
	if reuseWordsOf(a.inner.segment) != words || stateDialerDone != 8 || stateListenerDone != 16 {
		t.Error("the words of a spare have moved")
	}
}

func FuzzGreeting(f *testing.F) {
	f.Add(greeting{identity: 1, to: netip.MustParseAddrPort("127.0.0.1:1")}.encode())
	f.Add(answer{verdict: 99}.encode())
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, input []byte) {
		var message [greetingSize]byte
		copy(message[:], input)
		if hello, err := parseGreeting(&message); err == nil {
			if again, err := parseGreeting((*[greetingSize]byte)(hello.encode())); again != hello || err != nil {
				t.Errorf("%v reads back as %v, %v", hello, again, err)
			}
		}
		if _, err := parseAnswer((*[answerSize]byte)(message[:])); err != nil && report.ReasonOf(err) == report.Failed {
			t.Errorf("%v has no reason", err)
		}
	})
}

func (r *rig) connect(t *testing.T) *os.File {
	t.Helper()
	socket, err := r.reachOnce(r.address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = socket.Close() })
	return socket
}

func memfd(t *testing.T, size, seals int) *os.File {
	t.Helper()
	fd, err := unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	f := os.NewFile(uintptr(fd), "test")
	t.Cleanup(func() { _ = f.Close() })
	if err := f.Truncate(int64(size)); err != nil {
		t.Fatal(err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); err != nil {
		t.Fatal(err)
	}
	return f
}

func TestBadGreetingsAreRefused(t *testing.T) {
	r := newRig(t)
	size := segmentSize(basicTiers)
	const sealed = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	good := greeting{from: netip.MustParseAddrPort("127.0.0.1:0"), to: r.address.TCP}
	for name, test := range map[string]struct {
		message []byte
		file    *os.File
	}{
		"another protocol": {make([]byte, greetingSize), memfd(t, size, sealed)},
		"no segment":       {good.encode(), nil},
		"no extended one":  {greeting{from: good.from, to: good.to, extended: true}.encode(), memfd(t, size, sealed)},
		"unsealed":         {good.encode(), memfd(t, size, 0)},
		"too small":        {good.encode(), memfd(t, size-4096, sealed)},
		"read-only":        {good.encode(), memfd(t, size, sealed|unix.F_SEAL_WRITE)},
		"not a memfd":      {good.encode(), os.Stdout},
		"another address":  {greeting{from: good.from, to: netip.MustParseAddrPort("127.0.0.1:1")}.encode(), memfd(t, size, sealed)},
		"a foreign source": {greeting{from: netip.MustParseAddrPort("203.0.113.9:0"), to: good.to}.encode(), memfd(t, size, sealed)},
	} {
		socket := r.connect(t)
		var reply [answerSize]byte
		if err := transmit(socket, test.message, slices.DeleteFunc([]*os.File{test.file}, func(f *os.File) bool { return f == nil })...); err != nil {
			t.Fatal(err)
		}
		if _, err := io.ReadFull(socket, reply[:]); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if _, err := parseAnswer(&reply); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("%s: answered with %v", name, err)
		}
		if e := <-r.events; e.Kind != report.EventRefused {
			t.Errorf("%s: event %v", name, e)
		}
	}
	r.pair(t)
}

func TestHalfGreetingsAreBounded(t *testing.T) {
	defer func(n int, d time.Duration) { maxPending, greetingTime = n, d }(maxPending, greetingTime)
	maxPending, greetingTime = 4, 200*time.Millisecond
	r := newRig(t)
	var stalled []*os.File
	for range 3 * maxPending {
		socket := r.connect(t)
		mustWrite(t, socket, []byte(magic))
		stalled = append(stalled, socket)
	}
	for _, socket := range stalled {
		if _, err := io.ReadAll(socket); err != nil {
			t.Fatal(err)
		}
		if e := <-r.events; report.ReasonOf(e.Err) != report.Timeout {
			t.Errorf("event %v", e)
		}
	}
	for _, u := range r.group.Usage() {
		if u.Resource.String() == "conn" && u.Peak > int64(maxPending) {
			t.Errorf("%d greetings were pending at once", u.Peak)
		}
	}
	r.listener.Close()
}

func TestDialsEndWhenNobodyAccepts(t *testing.T) {
	defer func(n int) { maxPending = n }(maxPending)
	maxPending = 1
	r := newRig(t)
	l, addrs, err := r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, 0)
	if err != nil {
		t.Fatal(err)
	}
	queued := newEnd(t, l, addrs)
	if _, _, err := r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, time.Millisecond); !errors.Is(err, syscall.ETIMEDOUT) {
		t.Errorf("past the fallback delay: %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if _, _, err := r.Dial(ctx, netip.AddrPort{}, r.address, r.group, 0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("past the deadline: %v", err)
	}
	r.listener.Close()
	if _, err := queued.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a link that was never accepted reads %v", err)
	}
}

func TestTakenNameIsRetried(t *testing.T) {
	first := newRig(t)
	second := newRigAt(t, first.address)
	if err := second.listener.Live(); report.ReasonOf(err) != report.InUse {
		t.Fatalf("the second listener says %v", err)
	}
	first.listener.Close()
	if e := <-second.events; e.Kind != report.EventListenerUp || second.listener.Live() != nil {
		t.Fatalf("event %v", e)
	}
	second.pair(t)
}

func TestSocketFileModeDecides(t *testing.T) {
	dir, err := os.MkdirTemp("", "vl") //nolint:usetesting // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	name := filepath.Join(dir, "s")
	plain, err := net.Listen("unix", name)
	if err != nil {
		t.Fatal(err)
	}
	defer plain.Close()
	r := newRigAt(t, Address{Unix: name})
	r.pair(t)
	if err := os.Chmod(name, 0o400); err != nil {
		t.Fatal(err)
	}
	if _, _, err := r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, 0); report.ReasonOf(err) != report.OtherUser {
		t.Errorf("without write permission: %v", err)
	}
	r.listener.Close()
	if _, err := os.Lstat(name + fileSuffix); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("after Close: %v", err)
	}
}

func TestMayWrite(t *testing.T) {
	for _, test := range []struct {
		mode     uint32
		acl      bool
		uid, gid uint32
		want     bool
	}{
		{0o600, false, 10, 99, true}, {0o066, false, 10, 20, false},
		{0o660, false, 11, 20, true}, {0o606, false, 11, 20, false}, {0o660, true, 11, 20, false},
		{0o660, false, 11, 21, false}, {0o666, false, 11, 21, true}, {0o666, true, 11, 21, false},
	} {
		if got := mayWrite(&unix.Stat_t{Mode: test.mode, Uid: 10, Gid: 20}, !test.acl, test.uid, []uint32{test.gid}); got != test.want {
			t.Errorf("%+v: %v", test, got)
		}
	}
}

func TestCheckUser(t *testing.T) {
	self := uint32(os.Geteuid())
	transport := New(Config{Users: []uint32{self + 1}})
	if err := errors.Join(transport.checkUser(self), transport.checkUser(self+1)); err != nil {
		t.Error(err)
	}
	if err := transport.checkUser(self + 2); report.ReasonOf(err) != report.OtherUser {
		t.Errorf("a stranger: %v", err)
	}
}

func TestUnusableNameDoesNotHideAWildcard(t *testing.T) {
	exact := randomAddress()
	r := newRigAt(t, Address{TCP: netip.AddrPortFrom(netip.IPv4Unspecified(), exact.TCP.Port())})
	r.address = exact
	// A squatter whose backlog of one is full.
	fd, err := newSocket()
	if err != nil {
		t.Fatal(err)
	}
	defer os.NewFile(uintptr(fd), "squatter").Close()
	if err := errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: exact.name()}), unix.Listen(fd, 0)); err != nil {
		t.Fatal(err)
	}
	r.connect(t)
	r.pair(t)
}
