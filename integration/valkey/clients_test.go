//go:build kernel

package main

import (
	"context"
	"errors"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/valkey-io/valkey-go"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// A client is what the tests need of either library.
type client interface {
	// pipeline sends the commands at once, and returns their replies, which are strings.
	pipeline(ctx context.Context, commands ...[]string) ([]string, error)
	// subscribe passes on a channel's messages until ctx ends.
	subscribe(ctx context.Context, channel string, deliver func(string))
	publish(ctx context.Context, channel, message string) (receivers int64, err error)
}

// The timeouts allow for an emulated guest.
var libraries = map[string]func(*testing.T, *verbline.Dialer, string) client{
	"go-redis": func(t *testing.T, dialer *verbline.Dialer, addr string) client {
		options := goRedisOptions(dialer, addr)
		options.DialTimeout, options.ReadTimeout, options.PoolTimeout, options.PoolSize = guest.Patience, guest.Patience, guest.Patience, 4
		c := redis.NewClient(options)
		t.Cleanup(func() { _ = c.Close() })
		return goRedis{c}
	},
	"valkey-go": func(t *testing.T, dialer *verbline.Dialer, addr string) client {
		options := valkeyGoOptions(dialer, addr)
		options.ConnWriteTimeout, options.Dialer.Timeout = guest.Patience, guest.Patience
		c, err := valkey.NewClient(options)
		check(t, err)
		t.Cleanup(c.Close)
		return valkeyGo{c}
	},
}

type goRedis struct{ *redis.Client }

func (c goRedis) pipeline(ctx context.Context, commands ...[]string) (replies []string, _ error) {
	done, err := c.Pipelined(ctx, func(p redis.Pipeliner) error {
		for _, command := range commands {
			args := make([]any, len(command))
			for i, word := range command {
				args[i] = word
			}
			p.Do(ctx, args...)
		}
		return nil
	})
	for _, command := range done {
		reply, _ := command.(*redis.Cmd).Text()
		replies = append(replies, reply)
	}
	return replies, err
}

func (c goRedis) subscribe(ctx context.Context, channel string, deliver func(string)) {
	subscription := c.Subscribe(ctx, channel)
	context.AfterFunc(ctx, func() { _ = subscription.Close() })
	for message := range subscription.Channel() {
		deliver(message.Payload)
	}
}

func (c goRedis) publish(ctx context.Context, channel, message string) (int64, error) {
	return c.Publish(ctx, channel, message).Result()
}

type valkeyGo struct{ valkey.Client }

func (c valkeyGo) pipeline(ctx context.Context, commands ...[]string) (replies []string, failed error) {
	var built valkey.Commands
	for _, command := range commands {
		built = append(built, c.B().Arbitrary(command[0]).Args(command[1:]...).Build())
	}
	for _, result := range c.DoMulti(ctx, built...) {
		reply, err := result.ToString()
		replies, failed = append(replies, reply), errors.Join(failed, err)
	}
	return replies, failed
}

func (c valkeyGo) subscribe(ctx context.Context, channel string, deliver func(string)) {
	_ = c.Receive(ctx, c.B().Subscribe().Channel(channel).Build(), func(m valkey.PubSubMessage) { deliver(m.Message) })
}

func (c valkeyGo) publish(ctx context.Context, channel, message string) (int64, error) {
	return c.Do(ctx, c.B().Publish().Channel(channel).Message(message).Build()).AsInt64()
}
