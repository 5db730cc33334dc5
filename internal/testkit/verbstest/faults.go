package verbstest

import (
	"bytes"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
)

// A fault is a request of a's that must fail, end a's QP and change none of b's memory.
type fault struct {
	name    string
	status  verbs.Status
	request func(a, b *end) verbs.SendRequest
}

func (e *end) register(access verbs.Access) verbs.MR {
	return own(e.pd.RegisterMR(e.mem[:4096], access))(e.t)
}

var faults = []fault{
	{"WrongKey", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		request := oneSided(1, verbs.Write, a.buffer(0, 8), b.mr, 0)
		request.RKey ^= 1
		return request
	}},
	{"PastTheEnd", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		return oneSided(1, verbs.Write, a.buffer(0, 8), b.register(readWrite), 4096-7)
	}},
	{"ImmediatePastTheEnd", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		b.receive(2, b.buffer(8192, 8))
		return oneSided(1, verbs.WriteImmediate, a.buffer(0, 8), b.register(readWrite), 4096-7)
	}},
	{"BeforeTheStart", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		return oneSided(1, verbs.Read, a.buffer(0, 8), b.mr, -1)
	}},
	{"NoWriteRight", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		return oneSided(1, verbs.Write, a.buffer(0, 8), b.register(verbs.LocalWrite|verbs.RemoteRead), 0)
	}},
	{"NoReadRight", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		return oneSided(1, verbs.Read, a.buffer(0, 8), b.register(verbs.LocalWrite|verbs.RemoteWrite), 0)
	}},
	{"NoAtomicRight", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		if !a.device.Limits().Atomics {
			a.t.Skip("the device has no atomics")
		}
		request := oneSided(1, verbs.FetchAdd, a.buffer(0, 8), b.register(readWrite), 0)
		request.CompareAdd = 1
		return request
	}},
	{"RevokedKey", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		mr := must(b.pd.RegisterMR(b.mem, readWrite))(b.t)
		defer func() { check(b.t, mr.Close()) }()
		return oneSided(1, verbs.Write, a.buffer(0, 8), mr, 0)
	}},
	{"OtherDomain", verbs.RemoteAccessError, func(a, b *end) verbs.SendRequest {
		pd := own(b.device.AllocPD())(b.t)
		return oneSided(1, verbs.Write, a.buffer(0, 8), own(pd.RegisterMR(b.mem, readWrite))(b.t), 0)
	}},
	{"WrongLocalKey", verbs.LocalProtectionError, func(a, b *end) verbs.SendRequest {
		request := oneSided(1, verbs.Write, a.buffer(0, 8), b.mr, 0)
		request.Local.LKey ^= 1
		return request
	}},
	{"ShortReceive", verbs.RemoteInvalidRequest, func(a, b *end) verbs.SendRequest {
		b.receive(2, b.buffer(8192, 7))
		return verbs.SendRequest{ID: 1, Opcode: verbs.Send, Local: a.buffer(0, 8)}
	}},
}

// softRoCE has what Linux's Soft-RoCE reports in place of the standard's status.
var softRoCE = map[verbs.Status]verbs.Status{
	verbs.LocalProtectionError: verbs.Flushed,
	verbs.RemoteInvalidRequest: verbs.RemoteOperationError,
}

func (f fault) run(t *testing.T, a, b *end) {
	connect(a, b)
	if a.iwarp() {
		t.Skip("iWARP completes a request before the peer has judged it")
	}
	fill(a.mem[:8], 5)
	request := f.request(a, b)
	request.Flags = 0 // a failure completes whether signalled or not
	a.post(request, oneSided(3, verbs.Write, a.buffer(0, 8), b.mr, 16))
	if c := a.completions(1)[0]; c.ID != 1 || c.Status != f.status && (c.Status == verbs.Success || c.Status != softRoCE[f.status]) {
		t.Fatalf("request %d ended with %q, want request 1 with %q", c.ID, c.Status, f.status)
	}
	a.complete(3, verbs.Flushed)
	if !bytes.Equal(b.mem[:8192], make([]byte, 8192)) {
		t.Error("the peer's memory has changed")
	}
}
