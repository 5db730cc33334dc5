package loan

import (
	"errors"
	"os"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/quota"
)

// Config is what a Pool or a Mirror needs to know about its channel.
type Config struct {
	// Limit is the most bytes in all segments.
	Limit int64
	Payer *quota.Group
	// Domain is the device that moves the messages, or nil if the two ends map
	// the same pages.
	Domain link.Domain
}

// memory is one end's mapping of a segment.
type memory struct {
	*pool.Segment
	charge       *quota.Charge
	registration link.Registration // with a Domain
}

// allocate makes new memory. Without a Domain it also returns the file to share.
func (c *Config) allocate(size int, rights link.Rights) (m memory, file *os.File, err error) {
	if m.charge, err = c.Payer.Charge("shm", quota.SharedBytes, int64(size)); err != nil {
		return m, nil, err
	}
	err = sys.Spend(sys.MappingCost(size), func() (err error) {
		if c.Domain == nil {
			m.Segment, file, err = pool.Create("verbline-loans", size, size)
		} else if m.Segment, err = pool.Private(size); err == nil {
			if m.registration, err = c.Domain.Register(m.Bytes(), rights); err != nil {
				err = errors.Join(err, m.Close())
			}
		}
		return err
	})
	if err != nil {
		m.charge.Release()
	}
	return m, file, err
}

// attach maps the file that the peer's allocate returned.
func attach(file *os.File, size int) (m memory, _ error) {
	err := sys.Spend(sys.Cost{AddressSpace: int64(size), Mappings: 1}, func() (err error) {
		m.Segment, err = pool.Attach(file, size)
		return err
	})
	return m, err
}

// deregister takes the memory from the device. The mapping stays.
func (m *memory) deregister() {
	if m.registration != nil && m.registration.Close() == nil {
		m.registration = nil
	}
}

func (m *memory) free() {
	// Memory that a device may still hold must not go back to the system.
	if m.deregister(); m.registration == nil {
		_ = m.Close()
	}
	m.charge.Release()
}
