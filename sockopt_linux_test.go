package verbline

import (
	"net"
	"os"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

// The way of kernels that have no namespace cookie.
func TestListenersAreFoundInProc(t *testing.T) {
	for network, address := range map[string]string{"tcp": "127.0.0.1:0", "unix": "@verbline-test/" + strconv.Itoa(os.Getpid())} {
		l, err := net.Listen(network, address)
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		_ = sys.WithFD(l.(socket), func(fd int) error {
			if !listedInProc(fd) {
				t.Errorf("a %s listener of this namespace is not listed", network)
			}
			return nil
		})
	}
	unbound, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(unbound)
	if listedInProc(unbound) {
		t.Error("a socket that is in no list was found")
	}
}
