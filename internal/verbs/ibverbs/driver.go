//go:build linux && cgo

package ibverbs

/*
#cgo LDFLAGS: -ldl -lpthread
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"github.com/verbline/verbline/internal/verbs"
)

// The library is the process's: it is loaded once and never unloaded.
var library struct {
	sync.Mutex
	loaded bool
}

// Once an adapter is removed, every destroy gives EIO, and the library keeps the
// object's memory and descriptors unless this variable is set. Children would
// inherit the variable, so the shim sets the library's flag for it directly.
const allowDestroy = "RDMAV_ALLOW_DISASSOC_DESTROY"

type driver struct{ host host }

func newDriver() verbs.Driver { return driver{"/"} }

func (d driver) Devices() ([]verbs.DeviceInfo, error) { return d.host.usable(listDevices) }
func (d driver) OpenCM() (verbs.CM, error)            { return openCM(d.host, listDevices) }

func (d driver) Open(name string) (verbs.Device, error) {
	info, err := d.host.find(listDevices, name)
	if err != nil {
		return nil, err
	}
	return openDevice(d.host, info)
}

// load tries again after a failure, so that installing the library needs no restart.
func load(name string) error {
	library.Lock()
	defer library.Unlock()
	if library.loaded {
		return nil
	}
	var reason [512]C.char
	path := C.CString(name)
	defer C.free(unsafe.Pointer(path))
	_, userChose := os.LookupEnv(allowDestroy)
	if C.vl_load(path, C.bool(!userChose), &reason[0], C.size_t(len(reason))) != 0 {
		return fmt.Errorf("%w: %s; install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)",
			verbs.ErrNoLibrary, C.GoString(&reason[0]))
	}
	library.loaded = true
	return nil
}

func listDevices() ([]identity, error) {
	if err := load("libibverbs.so.1"); err != nil {
		return nil, err
	}
	for found := make([]C.vl_identity, 16); ; {
		result := C.vl_list(&found[0], C.int(len(found)))
		if result.error != 0 {
			return nil, fmt.Errorf("%w: %w", verbs.ErrNoDevice, failure("ibv_get_device_list", result.error))
		}
		if int(result.count) > len(found) {
			found = make([]C.vl_identity, result.count)
			continue
		}
		identities := make([]identity, result.count)
		for i := range identities {
			guid := (*[8]byte)(unsafe.Pointer(&found[i].guid))
			identities[i] = identity{C.GoString(&found[i].name[0]), binary.BigEndian.Uint64(guid[:]), int32(found[i].index)}
		}
		return identities, nil
	}
}

// failure turns the shim's result into an error that names the verb, or nil.
func failure(verb string, errno C.int) error {
	if errno == 0 {
		return nil
	}
	return os.NewSyscallError(verb, syscall.Errno(errno))
}
