package prom

import (
	"fmt"
	"os"
	"path/filepath"
)

const (
	portStateActive = 4
	bytesPerGigabit = 1e9 / 8
	bytesPerCount   = 4 // the data counters count 32-bit words
)

// ports exports what sysfs has on a device's ports. The software device is not
// there and an adapter may just have gone, neither of which spoils a scrape.
//
// Package procfs/sysfs can read a single device only in its newest versions, and
// requiring one of those would upgrade it in every program that imports Verbline.
func (s scrape) ports(device string) {
	folder := filepath.Join(s.sysfs, "class/infiniband", device, "ports")
	ports, _ := os.ReadDir(folder)
	for _, entry := range ports {
		port := entry.Name()
		if state, ok := leadingNumber(folder, port, "state"); ok {
			up := 0.0
			if state == portStateActive {
				up = 1
			}
			s.put(portUp, up, device, port)
		}
		if gigabits, ok := leadingNumber(folder, port, "rate"); ok {
			s.put(portRate, gigabits*bytesPerGigabit, device, port)
		}
		if count, ok := leadingNumber(folder, port, "counters/port_rcv_data"); ok {
			s.put(portReceived, count*bytesPerCount, device, port)
		}
		if count, ok := leadingNumber(folder, port, "counters/port_xmit_data"); ok {
			s.put(portSent, count*bytesPerCount, device, port)
		}
	}
}

// leadingNumber returns the number at the start of a file, such as "4: ACTIVE" or
// "2.5 Gb/sec (1X SDR)". A driver that lacks a counter writes "N/A" there.
func leadingNumber(path ...string) (n float64, ok bool) {
	text, err := os.ReadFile(filepath.Join(path...))
	if err == nil {
		_, err = fmt.Sscanf(string(text), "%f", &n)
	}
	return n, err == nil
}
