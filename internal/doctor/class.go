package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/verbs"
)

// examineClass reports the traffic class of a RoCE port's packets.
func (e *exam) examineClass(ctx context.Context, port readyPort) {
	class, err := defaultClass(ctx, e.driver, port.addr, e.options.Timeout)
	if err != nil {
		e.add(check("class", Note, "the default traffic class of %v is unknown: %v", port, err))
		return
	}
	e.port(port.device, port.number).DefaultTOS = new(int(class))
	e.add(checkClass(port, int(class), e.config))
}

func checkClass(port readyPort, class int, config verbline.Config) Check {
	has := fmt.Sprintf("the host's default traffic class on %v is %d (DSCP %d)", port, class, class>>2)
	switch set := config.TOSIsSet(); {
	case set && class != 0 && *config.TOS != class:
		return check("class", Warning, "%s, but VERBLINE_TOS overrides it with %d; unset VERBLINE_TOS unless the fabric keeps that class lossless too", has, *config.TOS)
	case set:
		return check("class", OK, "%s, and VERBLINE_TOS gives %d (DSCP %d)", has, *config.TOS, *config.TOS>>2)
	case class == 0:
		return check("class", Note, "%s; if the fabric has a lossless class, set it with `cma_roce_tos -d %s -p %d -t N` or VERBLINE_TOS",
			has, port.device, port.number)
	}
	return check("class", OK, "%s, and Verbline uses it", has)
}

// defaultClass finds the class that the kernel gives to a connection from addr
// that asks for none. The setting itself is in configfs, where only root can make
// it appear. So this sends the port a connection request of its own, reads the
// class in it, and rejects it.
func defaultClass(ctx context.Context, driver verbs.Driver, addr netip.Addr, timeout time.Duration) (uint8, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	cm, err := driver.OpenCM()
	if err != nil {
		return 0, err
	}
	defer cm.Close()
	var ids [2]verbs.ID
	for i := range ids {
		if ids[i], err = cm.CreateID(); err != nil {
			return 0, err
		}
		defer ids[i].Close()
	}
	listener, dialer, local := ids[0], ids[1], netip.AddrPortFrom(addr, 0)
	if err := listener.Bind(local, false); err != nil {
		return 0, err
	}
	if err := listener.Listen(1); err != nil {
		return 0, err
	}
	route, err := listener.Route()
	if err == nil {
		err = dialer.ResolveAddr(local, route.Local, timeout)
	}
	for err == nil {
		var event verbs.CMEvent
		if event, err = nextEvent(ctx, cm); err != nil {
			break
		}
		switch event.Type {
		case verbs.AddrResolved:
			err = dialer.ResolveRoute(timeout)
		case verbs.RouteResolved:
			const unusedQP = 0xfffffe // the request never reaches a queue pair
			err = dialer.Connect(verbs.ConnParams{QP: unusedQP})
		case verbs.ConnectRequest:
			attr, err := event.ID.QPAttr(verbs.StateRTR)
			_ = event.ID.Reject(nil)
			_ = event.ID.Close()
			return attr.Path.TrafficClass, err
		default:
			err = fmt.Errorf("the connection manager gave event %d with status %d", event.Type, event.Status)
		}
	}
	return 0, err
}

func nextEvent(ctx context.Context, cm verbs.CM) (verbs.CMEvent, error) {
	for ctx.Err() == nil {
		if event, ok, err := cm.NextEvent(); ok || err != nil {
			return event, err
		}
		time.Sleep(time.Millisecond)
	}
	return verbs.CMEvent{}, ctx.Err()
}
