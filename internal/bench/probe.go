package bench

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/verbline/verbline"
)

// probeTimeout bounds the dial that finds out whether a path works.
const probeTimeout = 5 * time.Second

// subject tries the route, and learns its device. Each round then has a
// connection of its own.
func (r Route) subject(ctx context.Context) (subject, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	conn, err := r.Dial(ctx)
	if err != nil {
		return subject{}, err
	}
	defer conn.Close()
	var label Row
	if fast, ok := conn.(*verbline.Conn); ok && r.Path == verbline.PathRDMA {
		label.Device = fast.Device()
		label.Software = r.Node.Config().SoftRoCE.IsValid() || isVirtual(label.Device)
	}
	return subject{label: label, round: func(ctx context.Context, c Case, length time.Duration) (Sample, error) {
		var loops []Loop
		for range max(c.Conns, 1) {
			client, err := r.Connect(ctx, c)
			if err != nil {
				return Sample{}, err
			}
			defer client.Close()
			loops = append(loops, client.Loop)
		}
		return measure(length, together(loops))
	}}, nil
}

// isVirtual reports whether a kernel device is one of Linux's own in software,
// such as Soft-RoCE, which sit on no bus.
func isVirtual(device string) bool {
	target, err := os.Readlink(filepath.Join("/sys/class/infiniband", device))
	return err == nil && strings.Contains(target, "/virtual/")
}

// Against measures the paths from node to a Serve at addr.
func Against(ctx context.Context, node *verbline.Node, addr string, o Options) ([]Row, error) {
	began := time.Now()
	var attempts []attempt
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA, verbline.PathTCP} {
		if o.allows(node, path) {
			attempts = append(attempts, attempt{path.String(), path, func() (subject, error) {
				return Route{Node: node, Path: path, Addr: addr}.subject(ctx)
			}})
		}
	}
	return o.interleave(ctx, began, attempts)
}
