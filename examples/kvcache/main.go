// Kvcache is a key-value cache with a fixed arena, for values of up to 64 MiB.
// Clients read and write the values in the server's memory themselves, under leases,
// and the server evicts the least recently looked up. docs/guides/stores.md explains it.
//
//	kvcache serve 127.0.0.1:7070 256     # an arena of 256 MiB
//	kvcache set 127.0.0.1:7070 colour green
//	kvcache set 127.0.0.1:7070 photo - <photo.jpg
//	kvcache get 127.0.0.1:7070 colour
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strconv"
	"time"

	"github.com/verbline/verbline"
)

var errUsage = errors.New("usage: kvcache serve ADDR MEBIBYTES | set ADDR KEY VALUE | set ADDR KEY - | get ADDR KEY")

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		if errors.Is(err, errUsage) {
			os.Exit(2)
		}
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) == 0 || len(args) != map[string]int{"serve": 3, "get": 3, "set": 4}[args[0]] {
		return errUsage
	}
	node, err := verbline.Default()
	if err != nil {
		return err
	}
	if args[0] == "serve" {
		mebibytes, err := strconv.ParseUint(args[2], 10, 24)
		if err != nil {
			return errUsage
		}
		listener, err := verbline.Listen("tcp", args[1])
		if err != nil {
			return err
		}
		log.Println("listening on", listener.Addr())
		return serve(ctx, node, listener, int(mebibytes)<<20)
	}

	var value []byte
	if args[0] == "set" {
		if value = []byte(args[3]); args[3] == "-" {
			if value, err = io.ReadAll(io.LimitReader(os.Stdin, maxValue+1)); err != nil {
				return err
			}
		}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	c, err := connect(ctx, node, args[1])
	if err != nil {
		return err
	}
	defer c.calls.Close()
	if args[0] == "set" {
		return c.set(ctx, args[2], value)
	}
	if value, err = c.get(ctx, args[2], nil); err == nil {
		_, err = os.Stdout.Write(value)
	}
	return err
}
