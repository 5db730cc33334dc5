package bench

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/verbline/verbline"
)

// Rank 0 fails at once, and the others wait for it until they are told to stop.
// Without that, the bubble reports a deadlock.
func TestAFailedJoinEndsTheOthersAndKeepsThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ranks rankSet
		for range 3 {
			near, far := net.Pipe()
			defer near.Close()
			ranks = append(ranks, ChildAt(near))
			go func() {
				_ = Answer(t.Context(), far, far, func(ctx context.Context, o order) (any, error) {
					if o.Join.Path == verbline.PathTCP {
						return nil, ctx.Err()
					}
					if o.Join.Rank > 0 {
						<-ctx.Done()
						return nil, ctx.Err()
					}
					return nil, errors.New("no memory")
				})
			}()
		}
		if _, err := ranks.join(t.Context(), verbline.PathSHM); err == nil || !strings.Contains(err.Error(), "rank 0: no memory") {
			t.Errorf("the join gave %v", err)
		}
		if _, err := ranks.join(t.Context(), verbline.PathTCP); err != nil {
			t.Errorf("the next join gave %v", err)
		}
	})
}
