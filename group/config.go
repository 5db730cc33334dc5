package group

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/pmi"
)

// maxSize is the most ranks in a group. Rank 0 holds a connection to each.
const maxSize = 4096

// Config says how to join. The zero value takes everything from the
// environment that the launcher has set up.
type Config struct {
	// Node supplies the allowed paths, the eager limit, the maximum fragment
	// size and the quota. Nil means [verbline.Default]. Close the Group
	// before its Node.
	Node *verbline.Node

	// Rank, Size and Master say which group to join and as which rank. If Size is not
	// 0, Join uses them and ignores the launcher. Master is the host and port on which
	// rank 0 listens while the ranks join.
	Rank, Size int
	Master     string

	// Addr, if set, is the only address on which this rank listens, and so picks the
	// network for messages to it.
	//
	// By default, rank 0 listens on Master's address, and each other rank on the local
	// address from which it reaches Master. If that address is not on an RDMA port,
	// the rank also listens over RDMA on the addresses that are, and other ranks try
	// those first.
	Addr netip.Addr
	// Network picks Addr, if that is not set, in a way that can be the same on
	// every host. It is the name of an interface, such as "ib0", or a prefix,
	// such as "192.0.2.0/24". Of several, separated by commas, the first that
	// this host has is used. The variable VERBLINE_GROUP_ADDR takes an Addr or
	// a Network.
	Network string

	// Token is a secret that every rank must know in order to join. The
	// variable is VERBLINE_GROUP_TOKEN. Without one, any process that reaches
	// Master while the ranks join can claim a rank. Under PMI none is needed,
	// since the launcher carries a random one.
	Token string
}

// complete fills c in from the environment. Size stays 0 if PMI has the rest.
// Network stays set only if Addr was picked by it.
func (c Config) complete(getenv func(string) string) (_ Config, err error) {
	c.Token = cmp.Or(c.Token, getenv("VERBLINE_GROUP_TOKEN"))
	if c.Addr.IsValid() {
		c.Network = ""
	} else if c.Network = cmp.Or(c.Network, strings.TrimSpace(getenv("VERBLINE_GROUP_ADDR"))); c.Network != "" {
		if c.Addr, err = netip.ParseAddr(c.Network); err == nil {
			c.Network = ""
		} else if c.Addr, err = addrIn(c.Network, hostaddr.All()); err != nil {
			return c, err
		}
	}
	if c.Addr.IsUnspecified() {
		return c, fmt.Errorf("the address (VERBLINE_GROUP_ADDR) is %v; want one that other ranks can dial", c.Addr)
	}
	switch {
	case c.Size != 0:
	case c.Rank != 0 || c.Master != "":
		return c, errors.New("the Config has a Rank or a Master, but no Size")
	case getenv("RANK") == "" && pmi.Offered(getenv):
		// Where both are present, RANK is from the nearer launcher.
		return c, nil
	case getenv("RANK")+getenv("WORLD_SIZE")+getenv("MASTER_ADDR")+getenv("MASTER_PORT") == "":
		c.Size = 1
	default:
		if err := c.readVariables(getenv); err != nil {
			return c, err
		}
	}
	if err := checkPlace(c.Rank, c.Size); err != nil || c.Size == 1 {
		return c, err
	}
	host, port, err := net.SplitHostPort(c.Master)
	addr, _ := netip.ParseAddr(host)
	if n, _ := strconv.ParseUint(port, 10, 17); err != nil || host == "" || addr.IsUnspecified() || n < 1 || n > 65535 {
		return c, fmt.Errorf("the master (MASTER_ADDR and MASTER_PORT) is %q; want the host and port at which ranks can dial rank 0", c.Master)
	}
	return c, nil
}

func (c *Config) readVariables(getenv func(string) string) (err error) {
	number := func(name string) int {
		n, bad := strconv.Atoi(getenv(name))
		if bad != nil && err == nil {
			err = fmt.Errorf("%s is %q; want a number: RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT go together", name, getenv(name))
		}
		return n
	}
	if c.Rank, c.Size = number("RANK"), number("WORLD_SIZE"); c.Size == 1 {
		return err
	}
	port := number("MASTER_PORT")
	if getenv("TORCHELASTIC_USE_AGENT_STORE") == "True" {
		port++ // torchrun's own store is on MASTER_PORT
	}
	c.Master = net.JoinHostPort(getenv("MASTER_ADDR"), strconv.Itoa(port))
	return err
}

func checkPlace(rank, size int) error {
	if size < 1 || size > maxSize {
		return fmt.Errorf("the size (WORLD_SIZE) is %d; a group has 1 to %d ranks", size, maxSize)
	}
	if rank < 0 || rank >= size {
		return fmt.Errorf("the rank (RANK) is %d; a group of %d has ranks 0 to %d", rank, size, size-1)
	}
	return nil
}
