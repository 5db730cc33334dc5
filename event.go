package verbline

import (
	"context"
	"log/slog"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/verbline/verbline/internal/report"
)

// An EventKind says what an [Event] is about. Later releases may add more.
type EventKind string

// These are the kinds of event. Their comments name the fields of the [Event].
const (
	EventFallback      = EventKind(report.EventFallback)      // a dial could not use Path, for Reason
	EventDeviceUp      = EventKind(report.EventDeviceUp)      // a device was opened, or came back
	EventDeviceDown    = EventKind(report.EventDeviceDown)    // a device failed or was removed
	EventPortUp        = EventKind(report.EventPortUp)        // a device's port came up
	EventPortDown      = EventKind(report.EventPortDown)      // a device's port went down; connections survive a short outage
	EventFabric        = EventKind(report.EventFabric)        // a device reported something else, which Detail names
	EventConnFailed    = EventKind(report.EventConnFailed)    // a connection failed, for the cause in Err
	EventConnSuspended = EventKind(report.EventConnSuspended) // a connection lost its way to the peer, and is looking for another
	EventConnMoved     = EventKind(report.EventConnMoved)     // a connection now uses Path and Device; Err says why it moved
	EventRefused       = EventKind(report.EventRefused)       // a listener turned a connection away
	EventListenerUp    = EventKind(report.EventListenerUp)    // a listener became reachable on Path
	EventListenerDown  = EventKind(report.EventListenerDown)  // a listener is not reachable on Path, for Reason
)

// An Event reports something that happened to a Node's devices, listeners or
// connections. Fields that do not apply to its Kind are zero.
type Event struct {
	Time   time.Time
	Kind   EventKind
	Path   Path
	Device string
	Port   int    // the number of the device's port
	Addr   string // the peer's address, or the listener's own
	Reason Reason
	Detail string
	Err    error
}

// String describes the event on one line, without its time and without control
// characters.
func (e Event) String() string {
	text := string(e.Kind) + " " + e.Path.String()
	if e.Device != "" && e.Device != e.Path.String() {
		text += " " + e.Device
	}
	if e.Port != 0 {
		text += " port " + strconv.Itoa(e.Port)
	}
	if e.Addr != "" {
		text += " " + e.Addr
	}
	if e.Detail != "" {
		text += ": " + e.Detail
	}
	if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, text)
}

// level keeps what is normal, such as having no adapter, out of a quiet log.
func (e Event) level() slog.Level {
	switch e.Kind {
	case EventDeviceDown:
		return slog.LevelError
	case EventPortDown, EventConnFailed, EventRefused:
		return slog.LevelWarn
	case EventFallback, EventListenerDown:
		switch e.Reason {
		case ReasonNoListener, ReasonNotLocal, ReasonNoDevice, ReasonNoRoute, ReasonUnsupported:
			return slog.LevelDebug
		}
		return slog.LevelWarn
	}
	return slog.LevelInfo
}

func (e Event) log(logger *slog.Logger) {
	ctx := context.Background()
	if !logger.Enabled(ctx, e.level()) {
		return
	}
	record := slog.NewRecord(e.Time, e.level(), "verbline: "+string(e.Kind), 0)
	for _, attr := range [][2]string{
		{"path", e.Path.String()}, {"device", e.Device}, {"addr", e.Addr}, {"reason", string(e.Reason)}, {"detail", e.Detail},
	} {
		if attr[1] != "" {
			record.AddAttrs(slog.String(attr[0], attr[1]))
		}
	}
	if e.Port != 0 {
		record.AddAttrs(slog.Int("port", e.Port))
	}
	if e.Err != nil {
		record.AddAttrs(slog.Any("error", e.Err))
	}
	_ = logger.Handler().Handle(ctx, record)
}
