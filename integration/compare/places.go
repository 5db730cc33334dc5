//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/bench"
)

// Addresses of scripts/guest. Orders travel on the network that has no RDMA.
const (
	secondGuest        = "192.0.2.2"
	secondGuestControl = "198.51.100.2:7000"
)

// program returns a command that is told to end when ctx or this process does.
func program(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

// self returns a command for this program in another role.
func self(ctx context.Context, role string, prefix []string, args ...string) (*exec.Cmd, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	line := append(append(prefix, path), args...)
	cmd := program(ctx, line[0], line[1:]...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	return cmd, nil
}

// namespaceCommand carries out p in a new network namespace. Without root, that
// takes a user namespace too.
func namespaceCommand(ctx context.Context, p plan) (*exec.Cmd, error) {
	cmd, err := self(ctx, "namespace", nil, p.encode())
	if err != nil {
		return nil, err
	}
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return cmd, nil
}

func inNamespace(ctx context.Context, encodedPlan string) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	loopback, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	loopback.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, loopback); err != nil {
		return fmt.Errorf("cannot bring up loopback in the new namespace (try as root): %w", err)
	}
	return conduct(ctx, encodedPlan, startWorker)
}

// startWorker starts one end of t on this machine.
func startWorker(ctx context.Context, t *trial) (*bench.Child, error) {
	var prefix []string
	if t.oneCPU {
		var allowed unix.CPUSet
		if err := unix.SchedGetaffinity(0, &allowed); err != nil {
			return nil, err
		}
		cpu := 0
		for !allowed.IsSet(cpu) {
			cpu++
		}
		// Pinned before it starts, the runtime sizes itself for one CPU.
		prefix = []string{"taskset", "--cpu-list", strconv.Itoa(cpu)}
	}
	cmd, err := self(ctx, "worker", prefix)
	if err != nil {
		return nil, err
	}
	return bench.StartChild(cmd)
}

// guestsCommand carries out p in two guests.
func guestsCommand(ctx context.Context, p plan) (*exec.Cmd, error) {
	path, err := os.Executable()
	if err != nil {
		return nil, err
	}
	script, err := findScript("guest")
	if err != nil {
		return nil, err
	}
	quote := func(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }
	cmd := program(ctx, script,
		roleVariable+"=guest1 "+quote(path)+" "+quote(p.encode()),
		roleVariable+"=guest2 "+quote(path))
	limit := 2*time.Minute + time.Duration(p.Rounds*len(p.Trials))*(time.Minute+4*guestStretch*p.Length)
	cmd.Env = append(os.Environ(), fmt.Sprintf("GUEST_SECONDS=%.0f", limit.Seconds()))
	fmt.Fprintln(os.Stderr, "measuring in two guests, which report when they have finished")
	return cmd, nil
}

// findScript returns the path of one of the repository's scripts.
func findScript(name string) (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		script := filepath.Join(dir, "scripts", name)
		if _, err := os.Stat(script); err == nil {
			return script, nil
		}
	}
	return "", errors.Join(fmt.Errorf("-guests needs scripts/%s: run it inside the repository", name), err)
}

func inFirstGuest(ctx context.Context, encodedPlan string) error {
	return conduct(ctx, encodedPlan, func(ctx context.Context, _ *trial) (*bench.Child, error) {
		var conn net.Conn
		err := poll(ctx, func() (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, "tcp", secondGuestControl)
			return err
		})
		if err != nil {
			return nil, err
		}
		return bench.ChildAt(conn), nil
	})
}

// inSecondGuest is the far end of one trial after another, until the first
// guest has finished.
func inSecondGuest(ctx context.Context) error {
	ln, err := net.Listen("tcp", secondGuestControl)
	if err != nil {
		return err
	}
	defer ln.Close()
	for ctx.Err() == nil {
		_ = ln.(*net.TCPListener).SetDeadline(time.Now().Add(time.Second))
		if conn, err := ln.Accept(); err == nil {
			_ = work(ctx, conn, conn, true) // the first guest reports a lost connection
			_ = conn.Close()
		} else if _, err := os.Stat(filepath.Join(os.Getenv("XCHG"), "1.status")); err == nil {
			break
		}
	}
	return nil
}

// poll calls try until it succeeds, for at most half a minute.
func poll(ctx context.Context, try func() error) error {
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		if err := try(); err == nil || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}
