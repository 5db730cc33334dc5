package verbline

import (
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// fabric is a Node's RDMA path, on the kernel's devices or on the software one.
type fabric struct {
	engine  *rdma.Engine
	resumer *native.Resumer  // nil if connections do not resume
	rails   *hostRails       // may be nil
	soft    *softroce.Driver // may be nil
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
	config := rdma.Config{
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
	}
	if f.engine = rdma.New(config); *c.Resume {
		resume := native.ResumeConfig{Engine: config, Port: uint16(c.ResumePort)}
		if len(c.Rails) > 0 {
			if f.rails, err = openRails(c, f.engine, config); err != nil {
				f.close()
				return err
			}
			resume.Rails = f.rails
		}
		f.resumer = native.NewResumer(resume)
	}
	return nil
}

// withResume adds resuming to the protocol of a dial or a listener, if it is Verbline's own.
func (s scope) withResume(p rdma.Protocol) rdma.Protocol {
	if p != (native.Protocol{}) {
		return p
	}
	return native.Protocol{Resumer: s.node.fabric.resumer, TCP: slices.Contains(s.paths, PathTCP)}
}

// allowsIWARP reports whether the user has asked for iWARP, by name or by leaving TCP out.
func (s scope) allowsIWARP() bool {
	return s.node.config.IWARP || !slices.ContainsFunc(s.paths, Path.plain)
}

func (f *fabric) close() {
	if f.resumer != nil {
		f.resumer.Close()
	}
	if f.rails != nil {
		f.rails.close()
	}
	f.engine.Close()
	if f.soft != nil {
		_ = f.soft.Close()
	}
}

func (f *fabric) stats() []DeviceStats {
	var all []DeviceStats
	devices := f.engine.Stats().Devices
	if f.rails != nil {
		for _, rail := range f.rails.extra {
			devices = append(devices, rail.engine.Stats().Devices...)
		}
	}
	for _, d := range devices {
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
