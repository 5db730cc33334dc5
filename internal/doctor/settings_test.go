//go:build linux

package doctor

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/portaddr"
	"github.com/verbline/verbline/internal/verbs"
)

func TestDoctorSaysHowToAskForIWARP(t *testing.T) {
	checks := func(transport string, config verbline.Config) []Check {
		e := exam{Report: Report{Devices: []Device{{Name: "irdma0", Transport: transport}}}, config: openNode(t, config).Config()}
		return e.checkIWARP()
	}
	expectCheck(t, checks(iWARP, verbline.Config{}), "iwarp", Warning, "irdma0", "VERBLINE_PATHS=rdma", "VERBLINE_IWARP=1")
	expectCheck(t, checks(iWARP, verbline.Config{IWARP: true}), "iwarp", Note, "iwpmd")
	expectCheck(t, checks(iWARP, verbline.Config{Paths: []verbline.Path{fabric}}), "iwarp", OK)
	expectCheck(t, checks(iWARP, verbline.Config{Paths: []verbline.Path{shm, fabric}}), "iwarp", Note, "holds its TCP port")
	if got := checks(roce, verbline.Config{}); got != nil {
		t.Errorf("on RoCE: %+v", got)
	}
}

func TestClass(t *testing.T) {
	for _, c := range []struct {
		class int
		tos   *int
		level Level
		text  string
	}{
		{106, nil, OK, "106 (DSCP 26), and Verbline uses it"},
		{106, new(0), Warning, "overrides it with 0"},
		{106, new(106), OK, "VERBLINE_TOS gives 106"},
		{0, new(104), OK, "VERBLINE_TOS gives 104"},
		{0, nil, Note, "cma_roce_tos -d mlx5_0 -p 1"},
	} {
		config := openNode(t, verbline.Config{TOS: c.tos}).Config()
		expectCheck(t, []Check{checkClass(readyPort{device: "mlx5_0", number: 1}, c.class, config)}, "class", c.level, c.text)
	}
}

func TestRailsArePortsOfTheirOwn(t *testing.T) {
	on := func(name, device string, active bool) portaddr.Addr {
		return portaddr.Addr{Prefix: netip.MustParsePrefix("192.0.2.1/24"), Interface: name, Device: device, Port: verbs.Port{Number: 1, Active: active}}
	}
	addrs := []portaddr.Addr{on("eth0", "mlx5_0", true), on("eth0.100", "mlx5_0", true), on("eth1", "mlx5_1", false), on("eth2", "mlx5_2", true)}
	c, rails := checkRails(addrs)
	if expectCheck(t, []Check{c}, "rails", Note, "eth2 (192.0.2.1/24 on mlx5_2 port 1)"); !slices.Equal(rails, []string{"eth0", "eth2"}) {
		t.Errorf("rails %v", rails)
	}
	c, _ = checkRails(addrs[:3])
	expectCheck(t, []Check{c}, "rails", Note, "no further rail")
}
