package softroce

type counter uint8

const (
	sentPackets counter = iota
	receivedPackets
	sendErrors
	malformedPackets
	icrcErrors
	strayPackets
	bouncedPackets
	duplicateRequests
	outOfSequenceRequests
	sequenceNaks
	rnrNaksSent
	rnrNaksReceived
	ackTimeouts
	earlyResends
	retries
	resentPackets
	retriesExceeded
	rnrRetriesExceeded
	resentMADs
	counterCount
)

// counterNames follow the kernel's Soft-RoCE where it counts the same thing.
var counterNames = [counterCount]string{
	sentPackets:           "sent_pkts",
	receivedPackets:       "rcvd_pkts",
	sendErrors:            "send_err",
	malformedPackets:      "malformed_pkts",
	icrcErrors:            "icrc_err",
	strayPackets:          "stray_pkts",
	bouncedPackets:        "port_unreachable",
	duplicateRequests:     "duplicate_request",
	outOfSequenceRequests: "out_of_seq_request",
	sequenceNaks:          "rcvd_seq_err",
	rnrNaksSent:           "send_rnr_err",
	rnrNaksReceived:       "rcvd_rnr_err",
	ackTimeouts:           "local_ack_timeout_err",
	earlyResends:          "early_resends",
	retries:               "completer_retry_err",
	resentPackets:         "resent_pkts",
	retriesExceeded:       "retry_exceeded_err",
	rnrRetriesExceeded:    "retry_rnr_exceeded_err",
	resentMADs:            "resent_cm_msgs",
}

// Counters returns the device's packet and error counts by name.
func (d *Driver) Counters() map[string]uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := make(map[string]uint64, counterCount)
	for c, name := range counterNames {
		all[name] = d.counts[c]
	}
	return all
}
