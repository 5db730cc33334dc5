package region

import (
	"errors"
	"sync/atomic"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
)

// flagSize is the size of the file that tells views of revocation.
const flagSize = 4096

// ErrViewClosed is the error of an access after View.Close.
var ErrViewClosed = errors.New("the view is closed")

// revokedWord is stored by Revoke, and loaded around each access to a view.
func revokedWord(flag []byte) *atomic.Uint32 { return pool.Word32(flag, 0) }

// A View is another process's region, mapped into this one.
type View struct {
	data, flag memory
	holds      holds // one until Close, and one for each access
}

// OpenView maps what Grant.Share returned. The caller still closes the files.
func OpenView(files Files, size int64, rights Rights) (v *View, err error) {
	err = sys.Spend(sys.Cost{AddressSpace: size + flagSize, Mappings: 2}, func() (err error) {
		v, err = mapView(files, size, rights)
		return err
	})
	return v, err
}

func mapView(files Files, size int64, rights Rights) (*View, error) {
	data, err := mapShared(files.Data, size, rights, true)
	if err != nil {
		return nil, err
	}
	flag, err := mapShared(files.Flag, flagSize, ReadOnly, false)
	if err != nil {
		return nil, errors.Join(err, data.close())
	}
	v := &View{data: data, flag: flag}
	v.holds.Store(1)
	return v, nil
}

// Do performs an access that has passed Check. It fails if the region was
// revoked at any time before it ended, since the owner may have reused the
// memory by then.
func (v *View) Do(a *Access) (old uint64, err error) {
	if !v.holds.take() {
		return 0, ErrViewClosed
	}
	revoked := revokedWord(v.flag.bytes)
	if revoked.Load() == 0 {
		old, err = a.perform(v.data.bytes)
	}
	// An atomic load may overtake earlier plain accesses: stores on amd64, and loads
	// too on arm64. An atomic store between them keeps them in order.
	var fence atomic.Uint32
	fence.Store(1)
	if revoked.Load() != 0 {
		old, err = 0, ErrRevoked
	}
	v.Close()
	return old, err
}

// Close unmaps the view once no access is under way. Its opener calls it once.
func (v *View) Close() {
	if v.holds.drop() {
		_ = v.data.close()
		_ = v.flag.close()
	}
}
