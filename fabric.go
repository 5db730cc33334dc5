package verbline

import (
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// fabric is a Node's RDMA path, on the kernel's devices or on the software one.
type fabric struct {
	engine *rdma.Engine
	soft   *softroce.Driver // may be nil
}

func (f *fabric) open(c Config, remotes *link.RemoteAddrs, reporter report.Reporter) (err error) {
	driver := ibverbs.New()
	if c.SoftRoCE.IsValid() {
		if f.soft, err = softroce.New(c.SoftRoCE.Unmap()); err != nil {
			return fmt.Errorf("VERBLINE_SOFT_ROCE or Config.SoftRoCE: %w", err)
		}
		driver = f.soft
	}
	var tos *uint8
	if c.TOSIsSet() {
		tos = new(uint8(*c.TOS))
	}
	f.engine = rdma.New(rdma.Config{
		Driver:              driver,
		CQSize:              c.CQSize,
		RetryCount:          uint8(*c.RetryCount),
		RNRRetryCount:       uint8(*c.RNRRetryCount),
		TOS:                 tos,
		AckTimeout:          c.AckTimeout,
		AckTimeoutIsDefault: c.AckTimeout == defaultAckTimeout,
		PeerTimeout:         c.PeerTimeout,
		Quota:               c.Quota,
		Remotes:             remotes,
		Report:              reporter,
	})
	return nil
}

// allowsIWARP reports whether the user has asked for iWARP, by name or by leaving TCP out.
func (s scope) allowsIWARP() bool {
	return s.node.config.IWARP || !slices.ContainsFunc(s.paths, Path.plain)
}

func (f *fabric) close() {
	f.engine.Close()
	if f.soft != nil {
		_ = f.soft.Close()
	}
}

func (f *fabric) stats() []DeviceStats {
	var all []DeviceStats
	for _, d := range f.engine.Stats().Devices {
		all = append(all, DeviceStats{
			Name: d.Name, CQs: d.CQs, CQEntries: d.CQEntries, CQReserved: d.CQReserved, Pollers: d.Pollers,
			QPs: d.QPs, PinnedBytes: d.PinnedBytes, WorkRequests: d.WorkRequests, Completions: d.Completions,
			DriverCalls: d.DriverCalls, PostCalls: d.PostCalls, Counters: d.Counters,
		})
	}
	return all
}

// WatchDevices opens every RDMA device, now and as new ones appear, so that
// their events reach [Node.Events]. Without it, a Node hears only from the
// devices that it uses. The error says why none can be opened now.
func (n *Node) WatchDevices() error {
	if err := n.begin(); err != nil {
		return err
	}
	defer n.starting.Done()
	if err := n.fabric.engine.Watch(); err != nil {
		return newPathError(PathRDMA, err)
	}
	return nil
}
