package rdma

import (
	"net/netip"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/verbs"
)

// The tests are in package rdma_test, because they import a protocol.

const (
	LastRetry    = lastRetry
	BareRetry    = bareRetry
	RNRTimer     = rnrTimer
	MaxSlowCalls = maxSlowCalls
	FlushWait    = flushWait
)

var (
	ExplainInterface = explainInterface
	KernelPinned     = kernelPinned
	MayGrow          = mayGrow
	AckTimeoutCode   = ackTimeoutCode
)

func EndpointOf(l link.Link) *Endpoint { return l.(interface{ self() *Endpoint }).self() }

func (ep *Endpoint) self() *Endpoint                   { return ep }
func (ep *Endpoint) QP() uint32                        { return ep.qp.Number() }
func (ep *Endpoint) HandleCMEvent(event verbs.CMEvent) { ep.handleCMEvent(event) }

func (ep *Endpoint) Mappings() int {
	ep.Lock()
	defer ep.Unlock()
	return len(ep.mappings)
}

func (e *Engine) SetBacklog(n int) { e.backlog = n }

func (l *Listener) Inject(t verbs.CMType) {
	l.mu.Lock()
	id := l.ids[l.addr.Addr()]
	l.mu.Unlock()
	l.handleCMEvent(verbs.CMEvent{Type: t, ID: id})
}

func (e *Engine) ExplainRoute(local, remote netip.Addr, err error) error {
	return e.explainRoute(local, remote, err)
}
