package verbline_test

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/verbline/verbline"
)

func TestDefaults(t *testing.T) {
	got := openNode(t, verbline.Config{}).Config()
	want := verbline.Config{
		Paths: only(shm, rdma, tcp), CQSize: 2047, RetryCount: new(7), RNRRetryCount: new(7), TOS: new(0),
		AckTimeout: 536870912, PeerTimeout: 30 * time.Second, Linger: 5 * time.Second,
		Spin: new(true), Resume: new(true), FallbackDelay: 300 * time.Millisecond, EagerLimit: 4096, MaxFragSize: 65536, Quota: got.Quota,
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

func TestFieldsWinOverVariables(t *testing.T) {
	for variable, value := range map[string]string{
		"PATHS": " TCP, shm ", "SHM_USERS": "12,13", "CQ_SIZE": "1k", "RETRY_COUNT": "0", "RNR_RETRY_COUNT": "3", "TOS": "0x68",
		"ACK_TIMEOUT": "67ms", "PEER_TIMEOUT": "1m", "LINGER": "1s", "FALLBACK_DELAY": "2s", "IWARP": "Yes", "EAGER_LIMIT": "128KiB", "LIMITS": "shm conn=2;mlx5_0 qp=1",
	} {
		t.Setenv("VERBLINE_"+variable, value)
	}
	got := openNode(t, verbline.Config{RNRRetryCount: new(0), Linger: time.Minute}).Config()
	want := verbline.Config{
		Paths: only(tcp, shm), SHMUsers: []string{"12", "13"}, CQSize: 1024, RetryCount: new(0), RNRRetryCount: new(0), TOS: new(104),
		AckTimeout: 67 * time.Millisecond, PeerTimeout: time.Minute, Linger: time.Minute,
		Spin: new(true), Resume: new(true), FallbackDelay: 2 * time.Second, IWARP: true, EagerLimit: 128 << 10, MaxFragSize: 128 << 10, Quota: got.Quota, Limits: "shm conn=2;mlx5_0 qp=1",
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

func TestBadVariablesAreNamed(t *testing.T) {
	for _, bad := range [][3]string{
		{"PATHS", "shm,udp", `"udp" is not a path`}, {"PATHS", "shm,shm", "twice"}, {"PATHS", "shm,", "not a path"},
		{"SHM_USERS", "no-such-user-anywhere", "known user"}, {"SOFT_ROCE", "on", "not an IP address"},
		{"SOFT_ROCE", "0.0.0.0", "one interface"}, {"CQ_SIZE", "0", "between"}, {"RETRY_COUNT", "8", "between 0 and 7"},
		{"RNR_RETRY_COUNT", "-1", "between"}, {"TOS", "high", "whole number"}, {"TOS", "256", "between"}, {"RAILS", "ib0,10.0.0.0/33", "10.0.0.0/33"}, {"IWARP", "maybe", "neither"}, {"FALLBACK_DELAY", "0s", "between"},
		{"ACK_TIMEOUT", "17", "missing unit"},
		{"PEER_TIMEOUT", "0", "between"}, {"LINGER", "-1s", "between"}, {"EAGER_LIMIT", "4KB", "ambiguous"},
		{"MAX_FRAG_SIZE", "1G", "between"}, {"LIMITS", "shm qp=1", "qp"}, {"LIMITS", "shm conn", "line 1"},
	} {
		t.Run(bad[0]+"="+bad[1], func(t *testing.T) {
			t.Setenv("VERBLINE_"+bad[0], bad[1])
			_, err := verbline.Open(verbline.Config{})
			if err == nil || !strings.Contains(err.Error(), "VERBLINE_"+bad[0]) || !strings.Contains(err.Error(), bad[2]) {
				t.Errorf("got %v, want %q", err, bad[2])
			}
		})
	}
}

func TestBadFieldsAreNamed(t *testing.T) {
	for want, config := range map[string]verbline.Config{
		"Config.Paths":       {Paths: only(9)},
		"Config.RetryCount":  {RetryCount: new(8)},
		"Config.SoftRoCE":    {SoftRoCE: netip.IPv6Unspecified()},
		"Config.MaxFragSize": {EagerLimit: 8192, MaxFragSize: 4096},
		"Config.Limits":      {Limits: "shm conn=many"},
	} {
		if _, err := verbline.Open(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
