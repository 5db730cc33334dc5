package region

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/testkit/litmus"
)

func shared(t *testing.T, r *Region, rights Rights) Files {
	t.Helper()
	files, ok := r.grants[rights-1].Share()
	if !ok {
		t.Fatal("the region is not shared")
	}
	t.Cleanup(files.Close)
	return files
}

func canWrite(f *os.File) bool {
	mem, err := mapDescriptor(int(f.Fd()), 8, true)
	if err == nil {
		_ = mem.close()
		return true
	}
	_, err = f.WriteAt([]byte{1}, 0)
	return err == nil
}

func TestReadOnlyDescriptors(t *testing.T) {
	var g Registry
	mixed := newRegion(t, &g, 4096, ReadWrite)
	reading, writing := shared(t, mixed, ReadOnly), shared(t, mixed, ReadWrite)
	info, err := reading.Data.Stat()
	check(t, err)
	if canWrite(reading.Data) || info.Mode().Perm() != 0o400 || !canWrite(writing.Data) || canWrite(writing.Flag) {
		t.Errorf("the descriptors' rights are wrong; the mode is %v", info.Mode())
	}
	if writing.Data.Truncate(0) == nil {
		t.Error("a holder can shrink the region")
	}

	// The seal holds even against the file's owner, who may change its mode.
	sealed := newRegion(t, &g, 4096, ReadOnly)
	data := shared(t, sealed, ReadOnly).Data
	check(t, data.Chmod(0o600))
	again, err := os.OpenFile("/proc/self/fd/"+strconv.Itoa(int(data.Fd())), os.O_RDWR, 0)
	check(t, err)
	defer again.Close()
	if canWrite(again) {
		t.Error("a read-only region can be opened again for writing")
	}
	sealed.Bytes()[0] = 1
}

func TestView(t *testing.T) {
	var g Registry
	r := newRegion(t, &g, 4096, ReadWrite)
	view, err := OpenView(shared(t, r, ReadWrite), 4096, ReadWrite)
	check(t, err)
	write := Access{Verb: link.Write, Offset: 4095, Bytes: []byte{7}}
	if _, err := view.Do(&write); err != nil || r.Bytes()[4095] != 7 {
		t.Errorf("a write gives %v", err)
	}
	check(t, r.Revoke())
	write.Bytes[0] = 8
	if _, err := view.Do(&write); !errors.Is(err, ErrRevoked) || r.Bytes()[4095] != 7 {
		t.Errorf("a write after Revoke gives %v", err)
	}
	view.Close()
	if _, err := view.Do(&write); !errors.Is(err, ErrViewClosed) {
		t.Errorf("a write after Close gives %v", err)
	}
}

func memfd(t *testing.T, seals int) *os.File {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	check(t, err)
	f := os.NewFile(uintptr(fd), "test")
	t.Cleanup(func() { _ = f.Close() })
	check(t, errors.Join(f.Truncate(4096), sys.AddSeals(fd, seals)))
	return f
}

func TestViewRefusesWhatCouldFault(t *testing.T) {
	var g Registry
	good := shared(t, newRegion(t, &g, 4096, ReadOnly), ReadOnly)
	for name, c := range map[string]struct {
		files Files
		size  int64
	}{
		"unsealed data":    {Files{memfd(t, 0), good.Flag}, 4096},
		"unsealed flag":    {Files{good.Data, memfd(t, 0)}, 4096},
		"overstated size":  {good, 4097},
		"size of no bytes": {good, 0},
	} {
		if _, err := OpenView(c.files, c.size, ReadOnly); err == nil {
			t.Errorf("%s is accepted", name)
		}
	}
}

func TestMap(t *testing.T) {
	var g Registry
	frozen := memfd(t, unix.F_SEAL_WRITE)
	if _, err := g.Map(frozen, ReadWrite, payer(t)); !errors.Is(err, ErrReadOnly) {
		t.Errorf("a file sealed against writing, as ReadWrite: %v", err)
	}
	r, err := g.Map(frozen, ReadOnly, payer(t))
	check(t, err)
	defer r.Close()
	view, err := OpenView(shared(t, r, ReadOnly), 4096, ReadOnly)
	check(t, err)
	view.Close()

	empty, err := os.Create(filepath.Join(t.TempDir(), "empty"))
	check(t, err)
	directory, err := os.Open(t.TempDir())
	check(t, err)
	for _, f := range []*os.File{empty, directory, nil} {
		if _, err := g.Map(f, ReadOnly, payer(t)); err == nil {
			t.Errorf("%v is accepted", f)
		}
		_ = f.Close()
	}
}

func TestViewNoticesRevocationDuringAnAccess(t *testing.T) {
	// The flag is the view's own first word, so this write revokes it.
	file := memfd(t, unix.F_SEAL_SHRINK)
	view, err := OpenView(Files{file, file}, 4096, ReadWrite)
	check(t, err)
	defer view.Close()
	if _, err := view.Do(&Access{Verb: link.Write, Bytes: []byte{1}}); !errors.Is(err, ErrRevoked) {
		t.Errorf("the access gives %v", err)
	}
}

// A write that succeeds has landed before the revocation, so the owner sees it afterwards.
func TestViewOrdersAnAccessBeforeItsLastCheck(t *testing.T) {
	var g Registry
	r := newRegion(t, &g, 4096, ReadWrite)
	view, err := OpenView(shared(t, r, ReadWrite), 4096, ReadWrite)
	check(t, err)
	defer view.Close()
	flag, word, access := revokedWord(r.flag.bytes), pool.Word32(r.Bytes(), 0), Access{Verb: link.Write, Bytes: []byte{1}}
	var seen uint32
	write := func() { _, err = view.Do(&access) }
	revoke := func() {
		flag.Store(1)
		seen = word.Load()
	}
	if late := litmus.Run(revoke, write, func() bool {
		flag.Store(0)
		word.Store(0)
		return err == nil && seen == 0
	}); late > 0 {
		t.Errorf("%d successful writes landed after the revocation", late)
	}
}
