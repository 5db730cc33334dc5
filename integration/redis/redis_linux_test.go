// Package redis tests an unchanged go-redis client against a redcon server.
package redis

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/tidwall/redcon"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

const poolSize = 20

func TestMain(m *testing.M) { child.Main(m, serve) }

// valueOf is the 1,000 bytes that the server has for a key.
func valueOf(key string) string { return strings.Repeat(key+" ", 1000)[:1000] }

// serve answers GET on the address in its argument. It answers WAIT only once
// poolSize connections have sent that.
func serve() {
	l, err := verbline.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	log.Println("listening on", l.Addr())
	var waiting sync.WaitGroup
	waiting.Add(poolSize)
	log.Fatal(redcon.Serve(l, func(conn redcon.Conn, command redcon.Command) {
		switch strings.ToUpper(string(command.Args[0])) {
		case "GET":
			conn.WriteBulkString(valueOf(string(command.Args[1])))
		case "WAIT":
			waiting.Done()
			waiting.Wait()
			conn.WriteString("OK")
		default:
			conn.WriteError("ERR unknown command")
		}
	}, nil, nil))
}

// newClient returns a client that never repeats a request, so no failure is hidden.
func newClient(t *testing.T, path verbline.Path, addr string) *goredis.Client {
	dialer := verbline.Dialer{Node: exampletest.NewHost(path).Node(t)}
	client := goredis.NewClient(&goredis.Options{
		Addr: addr, PoolSize: poolSize, MaxRetries: -1, ReadTimeout: exampletest.Patience, WriteTimeout: exampletest.Patience,
		Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, addr)
			if err == nil && verbline.PathOf(conn) != path {
				t.Errorf("a connection took %v", verbline.PathOf(conn))
			}
			return conn, err
		},
	})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// The client writes the whole pipeline before it reads, and the server stops
// reading while its answers are not taken.
func TestLongPipeline(t *testing.T) {
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		host := exampletest.NewHost(path)
		addr := exampletest.Serve(t, host.Command(t, host.AnyPort())).Addr
		key := func(i int) string { return fmt.Sprintf("a-key-of-a-usual-length:%08d", i) }
		pipeline := newClient(t, path, addr).Pipeline()
		answers := make([]*goredis.StringCmd, 40000)
		for i := range answers {
			answers[i] = pipeline.Get(t.Context(), key(i))
		}
		if _, err := pipeline.Exec(t.Context()); err != nil {
			t.Fatal(err)
		}
		for i, answer := range answers {
			if answer.Val() != valueOf(key(i)) {
				t.Fatalf("answer %d is %.40q", i, answer.Val())
			}
		}
	})
}

func TestIdlePoolSurvivesAKilledServer(t *testing.T) {
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		host := exampletest.NewHost(path)
		server := exampletest.Serve(t, host.Command(t, host.AnyPort()))
		client := newClient(t, path, server.Addr)
		useWholePool := func() {
			var requests sync.WaitGroup
			for range poolSize {
				requests.Go(func() {
					if err := client.Do(t.Context(), "WAIT").Err(); err != nil {
						t.Error(err)
						_ = server.Kill() // or else the other requests would wait for this one
					}
				})
			}
			requests.Wait()
		}
		if useWholePool(); client.PoolStats().IdleConns != poolSize {
			t.Fatalf("the pool has %+v", client.PoolStats())
		}

		if err := server.Kill(); err != nil {
			t.Fatal(err)
		}
		server.Wait()
		server = exampletest.Serve(t, host.Command(t, server.Addr))
		time.Sleep(time.Second) // the stated time, in which no connection is used
		useWholePool()
	})
}
