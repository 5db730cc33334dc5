package group

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/units"
	"github.com/verbline/verbline/quota"
)

// A placement is a rank's part of the second round.
type placement struct {
	Leader                  int32 // of the ranks that it has met, or -1 if it shares no memory
	EagerLimit, MaxFragSize int32
}

// share gives g the mesh of the ranks that it meets on its host, if any.
func (j *joining) share(ctx context.Context, g *Group, key []byte) error {
	settings := j.Node.Config()
	own := placement{-1, int32(settings.EagerLimit), int32(settings.MaxFragSize)}
	meeting, err := j.meet(ctx, settings, key)
	if err != nil {
		return err
	}
	if meeting != nil {
		defer meeting.Close()
		own.Leader = int32(meeting.Leader())
	}
	part, _ := binary.Append(nil, binary.LittleEndian, own)
	parts, err := j.control.exchange(ctx, part)
	if err != nil || meeting == nil {
		return err
	}
	locals, err := own.neighbours(j.Rank, parts)
	if err != nil {
		return err
	}
	plan, err := mesh.NewPlan(len(locals), settings.EagerLimit, settings.MaxFragSize)
	if err != nil {
		return err
	}
	if meeting.Leader() == j.Rank {
		if err := sys.CheckMemory(plan.Total()); err != nil {
			return fmt.Errorf("the shared segment for %d ranks takes %s; lower VERBLINE_MAX_FRAG_SIZE or VERBLINE_EAGER_LIMIT, "+
				"or give the job more memory: %w", plan.Procs, units.Bytes(plan.Total()), err)
		}
	}
	if g.charge, err = j.Node.Quota().Charge("shm", quota.SharedBytes, plan.Total()); err != nil {
		return fmt.Errorf("the shared segment for %d ranks: %w", plan.Procs, err)
	}
	if g.mesh, err = meeting.Build(ctx, locals, plan); err != nil {
		return err
	}
	g.locals = locals
	for peer, rank := range locals {
		g.peers[rank] = peer
	}
	return nil
}

// meet returns nil if this rank should not or cannot share memory, and has
// another path.
func (j *joining) meet(ctx context.Context, settings verbline.Config, key []byte) (*mesh.Meeting, error) {
	if settings.Paths[0] != verbline.PathSHM {
		return nil, nil
	}
	users, err := sys.LookupUsers(settings.SHMUsers)
	if err != nil {
		return nil, err
	}
	meeting, err := mesh.Meet(ctx, mesh.Invitation{Key: key, Rank: j.Rank, Users: append(users, uint32(os.Geteuid()))})
	if err == nil || len(settings.Paths) == 1 || ctx.Err() != nil {
		return meeting, err
	}
	if settings.Logger != nil {
		settings.Logger.Warn("rank shares no segment", "rank", j.Rank, "err", err)
	}
	return nil, nil
}

// neighbours returns the ranks with the same leader as p, which is self's.
func (p placement) neighbours(self int, parts [][]byte) (ranks []int, err error) {
	for rank, part := range parts {
		other := p
		if rank != self {
			if _, err := binary.Decode(part, binary.LittleEndian, &other); err != nil {
				return nil, &RankError{rank, fmt.Errorf("gave no placement: %w", err)}
			}
		}
		if other.Leader != p.Leader {
			continue
		}
		if other != p {
			return nil, fmt.Errorf("ranks %d and %d share a host, but have eager limits of %d and %d and maximum fragment sizes of %d and %d; "+
				"VERBLINE_EAGER_LIMIT and VERBLINE_MAX_FRAG_SIZE must be the same for both",
				self, rank, p.EagerLimit, other.EagerLimit, p.MaxFragSize, other.MaxFragSize)
		}
		ranks = append(ranks, rank)
	}
	return ranks, nil
}
