package verbline

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/portaddr"
	"github.com/verbline/verbline/internal/rails"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// railsLife is how long the host's addresses are used before they are read again.
const railsLife = 10 * time.Second

// hostRails are a Node's rails. They implement native.Rails.
type hostRails struct {
	list   rails.List
	driver verbs.Driver
	// On the software device, each rail is a device with an engine of its own.
	engines map[netip.Addr]*rdma.Engine
	extra   []softRail

	mu      sync.Mutex
	all     []rails.Rail // dials may leave from these
	onPorts []rails.Rail // those of them that are on an RDMA port now
	read    time.Time    // zero if the rails are fixed
	reading sync.WaitGroup
}

type softRail struct {
	engine *rdma.Engine
	device *softroce.Driver
}

// openRails finds the rails of c. first is the Node's engine, and config its settings.
func openRails(c Config, first *rdma.Engine, config rdma.Config) (*hostRails, error) {
	list, err := rails.Parse(c.Rails)
	if err != nil {
		return nil, err
	}
	r := &hostRails{list: list, driver: config.Driver}
	if !c.SoftRoCE.IsValid() {
		r.refresh()
		return r, nil
	}
	r.engines = map[netip.Addr]*rdma.Engine{c.SoftRoCE.Unmap(): first}
	for _, addr := range list.Addrs {
		if r.engines[addr] != nil {
			continue
		}
		device, err := softroce.NewNamed(addr, fmt.Sprint("soft", len(r.engines)))
		if err != nil {
			r.close()
			return nil, fmt.Errorf("VERBLINE_RAILS or Config.Rails: %w", err)
		}
		config.Driver = device
		r.engines[addr] = rdma.New(config)
		r.extra = append(r.extra, softRail{r.engines[addr], device})
	}
	subnets := hostaddr.All()
	for _, addr := range slices.SortedFunc(maps.Keys(r.engines), netip.Addr.Compare) {
		if i := slices.IndexFunc(subnets, func(a hostaddr.Addr) bool { return a.Contains(addr) }); i >= 0 {
			r.all = append(r.all, list.Select([]hostaddr.Addr{{Prefix: netip.PrefixFrom(addr, subnets[i].Bits()), Interface: subnets[i].Interface}})...)
		}
	}
	r.onPorts = r.all
	return r, nil
}

// refresh reads the host's addresses. iWARP has no rails, since its ports are TCP's.
func (r *hostRails) refresh() {
	all := r.list.Select(hostaddr.Global())
	var found []portaddr.Addr
	if devices, err := r.driver.Devices(); err == nil {
		found, _ = portaddr.Find(r.driver, devices) // dials and listeners report what is wrong
	}
	onPorts := slices.DeleteFunc(slices.Clone(all), func(rail rails.Rail) bool {
		return !slices.ContainsFunc(found, func(a portaddr.Addr) bool { return a.Prefix.Addr() == rail.Local && a.Transport != verbs.IWARP })
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	r.all, r.onPorts, r.read = all, onPorts, time.Now()
}

// current does not block. It has old rails read again in the background.
func (r *hostRails) current() (all, onPorts []rails.Rail) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.read.IsZero() && time.Since(r.read) > railsLife {
		r.read = time.Now()
		r.reading.Go(r.refresh)
	}
	return r.all, r.onPorts
}

func (r *hostRails) Offer(accepted netip.Addr) (routes []native.Route) {
	_, onPorts := r.current()
	for _, rail := range onPorts {
		if rail.Local != accepted {
			routes = append(routes, native.Route{Engine: r.engines[rail.Local], Local: rail.Local})
		}
	}
	return routes
}

func (r *hostRails) Routes(dialed native.Route, offered []netip.Addr) []native.Route {
	all, _ := r.current()
	routes := []native.Route{dialed}
	for _, pair := range rails.Pairs(all, rails.Pair{Local: dialed.Local, Remote: dialed.Remote}, offered)[1:] {
		routes = append(routes, native.Route{Engine: r.engines[pair.Local], Local: pair.Local, Remote: pair.Remote})
	}
	return routes
}

// close comes after the Node's connections have ended.
func (r *hostRails) close() {
	r.reading.Wait()
	for _, rail := range r.extra {
		rail.engine.Close()
		_ = rail.device.Close()
	}
}
