package native

import (
	"os"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs"
)

// ConnectionsWithin estimates how many idle connections on a device fit in a memlock limit.
func ConnectionsWithin(info verbs.DeviceInfo, memlock int64, cqSize int) int64 {
	page := int64(os.Getpagesize()) // the unit of pinning
	return rdma.ConnectionsWithin(info, memlock, cqSize, rdma.Needs{Sends: sendDepth, Receives: receiveDepth}, (IdlePinned+page-1)/page*page)
}
