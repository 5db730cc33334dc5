package prom

// A metric is a counter if its name ends in _total, and otherwise a gauge.
type metric struct{ name, labels, help string }

var (
	dials          = &metric{"dials_total", "path", "Connections dialled."}
	accepts        = &metric{"accepts_total", "path", "Connections accepted."}
	failedDials    = &metric{"failed_dials_total", "", "Dials that failed on every allowed path."}
	fallbacks      = &metric{"fallbacks_total", "path reason", "Times that a dial passed over a path."}
	connections    = &metric{"connections", "path", "Open connections on a fast path."}
	readBytes      = &metric{"read_bytes_total", "path", "Bytes read from connections on a fast path."}
	writtenBytes   = &metric{"written_bytes_total", "path", "Bytes written to connections on a fast path."}
	queuedBytes    = &metric{"queued_bytes", "path direction", "Bytes that were written and that the reading program has not read."}
	blockedWriters = &metric{"blocked_writers", "path", "Connections on which a writer waits for room."}
	sharedBytes    = &metric{"shared_bytes", "", "Memory in the rings of shared-memory connections."}
	events         = &metric{"events_total", "kind", "Events of the Node."}
	droppedEvents  = &metric{"dropped_events_total", "", "Events that a feed or the log had no room for."}

	cqs          = &metric{"cqs", "device", "Completion queues."}
	cqEntries    = &metric{"cq_entries", "device", "Entries in all completion queues."}
	cqReserved   = &metric{"cq_reserved_entries", "device", "Completion queue entries promised to connections."}
	pollers      = &metric{"pollers", "device", "Goroutines that serve completion queues."}
	qps          = &metric{"qps", "device", "Queue pairs."}
	pinnedBytes  = &metric{"pinned_bytes", "device", "Registered memory."}
	workRequests = &metric{"work_requests_total", "device", "Work requests posted."}
	completions  = &metric{"completions_total", "device", "Completions polled."}
	driverCalls  = &metric{"driver_calls_total", "device", "Calls of the driver on the data path."}
	hardware     = &metric{"hardware_total", "device name", "The device's own counts, such as retransmissions and errors, for all its users."}

	portUp       = &metric{"port_up", "device port", "Whether a port is active."}
	portRate     = &metric{"port_rate_bytes_per_second", "device port", "The speed of a port's link."}
	portReceived = &metric{"port_received_bytes_total", "device port", "Bytes that a port received, for all its users."}
	portSent     = &metric{"port_sent_bytes_total", "device port", "Bytes that a port sent, for all its users."}

	quotaUse      = &metric{"quota_use", "group device resource", "What a quota group and those below it hold."}
	quotaPeak     = &metric{"quota_peak", "group device resource", "The most that a quota group has held."}
	quotaLimit    = &metric{"quota_limit", "group device resource", "A quota group's own limit, where it has one."}
	quotaRefusals = &metric{"quota_refusals_total", "group device resource", "Charges that a limit refused."}
)

var metrics = [...]*metric{
	dials, accepts, failedDials, fallbacks, connections, readBytes, writtenBytes, queuedBytes, blockedWriters,
	sharedBytes, events, droppedEvents,
	cqs, cqEntries, cqReserved, pollers, qps, pinnedBytes, workRequests, completions, driverCalls, hardware,
	portUp, portRate, portReceived, portSent,
	quotaUse, quotaPeak, quotaLimit, quotaRefusals,
}
