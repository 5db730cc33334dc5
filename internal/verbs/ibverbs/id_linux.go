//go:build cgo

package ibverbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/verbs"
)

type id struct {
	cm     *cm
	uid    uint64
	number uint32 // the kernel's

	// mu is held for each command, so that none reaches a later owner of number.
	mu         sync.Mutex
	closed     bool
	connecting *blockingCall // see connectInBackground
}

// call sends a command about an id, unless that has been closed.
func call[T any](i *id, name string, cmd command, body T, l *pinned) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.closed {
		if l != nil {
			l.pinner.Unpin()
		}
		return os.ErrClosed
	}
	i.cm.calls.acquire()
	defer i.cm.calls.release()
	return send(i.cm, name, cmd, body, l)
}

func option[T uint8 | int32](i *id, name uint32, value T) error {
	var l pinned
	addr := pin(&l, &value)
	return call(i, "rdma_set_option", cmdSetOption, setOption{value: addr, id: i.number, name: name, size: uint32(l.size)}, &l)
}

func (i *id) SetTOS(tos uint8) error         { return option(i, optionTOS, tos) }
func (i *id) SetAckTimeout(code uint8) error { return option(i, optionAckTimeout, code) }

func (i *id) Bind(local netip.AddrPort, v6only bool) error {
	if local.Addr().Unmap().Is6() { // the default is a system setting
		var only int32
		if v6only {
			only = 1
		}
		if err := option(i, optionFamilyOnly, only); err != nil {
			return err
		}
	}
	cmd := bind{id: i.number}
	var err error
	if cmd.size, err = cmd.addr.set(local); err != nil {
		return err
	}
	err = call(i, "rdma_bind_addr", cmdBind, cmd, nil)
	// Where either of two binds is a wildcard, the kernel reports their clash
	// as it does an address of another host.
	if errors.Is(err, unix.EADDRNOTAVAIL) && local.Port() != 0 && (local.Addr().Unmap().IsUnspecified() || hostaddr.IsLocal(local.Addr())) {
		return os.NewSyscallError("rdma_bind_addr", unix.EADDRINUSE)
	}
	return err
}

func (i *id) Listen(backlog int) error {
	return call(i, "rdma_listen", cmdListen, plainRequest{i.number, uint32(min(max(backlog, 0), math.MaxInt32))}, nil)
}

func milliseconds(d time.Duration) uint32 {
	return uint32(min(max(d.Milliseconds(), 1), math.MaxInt32))
}

func (i *id) ResolveAddr(local, remote netip.AddrPort, timeout time.Duration) (err error) {
	cmd := resolveAddr{id: i.number, timeout: milliseconds(timeout)}
	if cmd.localSize, err = cmd.local.set(local); err != nil {
		return err
	}
	if cmd.remoteSize, err = cmd.remote.set(remote); err != nil {
		return err
	}
	return call(i, "rdma_resolve_addr", cmdResolveAddr, cmd, nil)
}

func (i *id) ResolveRoute(timeout time.Duration) error {
	return call(i, "rdma_resolve_route", cmdResolveRoute, plainRequest{i.number, milliseconds(timeout)}, nil)
}

func (i *id) Route() (verbs.Route, error) {
	route, _, err := i.route()
	return route, err
}

func (i *id) route() (_ verbs.Route, iwarp bool, _ error) {
	var l pinned
	raw := &queryAddrResp{index: -1}
	err := call(i, "rdma_query_addr", cmdQuery, request{response: pin(&l, raw), id: i.number}, &l)
	if err != nil {
		return verbs.Route{}, false, err
	}
	route := verbs.Route{Port: raw.port, Local: raw.local.get(), Remote: raw.remote.get()}
	var device knownDevice
	if raw.port != 0 { // ports count from 1, whereas a GUID can be 0
		device, err = i.cm.device(binary.BigEndian.Uint64(raw.guid[:]), raw.index)
	}
	route.Device = device.name
	return route, device.iwarp, err
}

func (i *id) QPAttr(state verbs.QPState) (verbs.QPAttr, error) {
	var l pinned
	raw := new(qpAttr)
	if err := call(i, "rdma_init_qp_attr", cmdInitQPAttr, request{pin(&l, raw), i.number, uint32(state)}, &l); err != nil {
		return verbs.QPAttr{}, err
	}
	return raw.decode(state), nil
}

func checkPrivate(private []byte, limit int) error {
	if len(private) > limit {
		return fmt.Errorf("%d bytes of private data, of at most %d: %w", len(private), limit, unix.EINVAL)
	}
	return nil
}

func (i *id) Connect(params verbs.ConnParams) error {
	if err := checkPrivate(params.Private, verbs.MaxConnectData); err != nil {
		return err
	}
	cmd := connect{param: encodeParams(params), id: i.number, ece: ece(params.ECE)}
	if _, iwarp, err := i.route(); err != nil {
		return err
	} else if iwarp {
		return i.connectInBackground(cmd)
	}
	return call(i, "rdma_connect", cmdConnect, cmd, nil)
}

func (i *id) cancelConnect() {
	i.mu.Lock()
	call := i.connecting
	i.connecting = nil
	i.mu.Unlock()
	if call != nil {
		call.cancel()
	}
}

// Accept gives the kernel the uid. Until then it drops this id's events, and
// Accept fails if the dialer has given up.
func (i *id) Accept(params verbs.ConnParams) error {
	if err := checkPrivate(params.Private, verbs.MaxAcceptData); err != nil {
		return err
	}
	return call(i, "rdma_accept", cmdAccept, accept{uid: i.uid, param: encodeParams(params), id: i.number, ece: ece(params.ECE)}, nil)
}

func (i *id) Establish() error {
	return call(i, "rdma_establish", cmdAccept, accept{uid: i.uid, id: i.number}, nil)
}

func (i *id) Reject(private []byte) error {
	if err := checkPrivate(private, verbs.MaxRejectData); err != nil {
		return err
	}
	cmd := reject{id: i.number}
	cmd.privateSize = uint8(copy(cmd.private[:], private))
	return call(i, "rdma_reject", cmdReject, cmd, nil)
}

func (i *id) Notify() error {
	if err := call(i, "rdma_notify", cmdNotify, plainRequest{i.number, uint32(verbs.CommEstablished)}, nil); !errors.Is(err, unix.EISCONN) {
		return err
	}
	return nil
}

func (i *id) Disconnect() error {
	return call(i, "rdma_disconnect", cmdDisconnect, i.number, nil)
}

func (i *id) Close() error {
	i.mu.Lock()
	closed := i.closed
	i.closed = true
	i.mu.Unlock()
	if closed {
		return os.ErrClosed
	}
	i.cancelConnect()
	defer i.cm.forget(i)
	i.cm.destroys.acquire()
	defer i.cm.destroys.release()
	var l pinned
	return send(i.cm, "rdma_destroy_id", cmdDestroyID, request{response: pin(&l, new(uint32)), id: i.number}, &l)
}
