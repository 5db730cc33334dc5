//go:build linux

package isolation

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
)

func as(uid uint32, groups ...uint32) syscall.SysProcAttr {
	return syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid, Groups: groups}}
}

// sharedFolder is like /tmp: anyone may add a file.
func sharedFolder(t testing.TB) string {
	dir, err := os.MkdirTemp("/tmp", "vl") //nolint:usetesting // other users must reach it
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o777|os.ModeSticky))
	return dir
}

func TestStrangerWithTheNameGetsNoClients(t *testing.T) {
	address, node := freeAddress(), open(t, verbline.Config{})
	start(t, as(4001), "VERBLINE_PATHS=tcp").expect(t, "listen unix @verbline/tcp/"+address, "listening")
	if got := listen(t, node, "tcp", address).Paths()[0]; got.Reason != verbline.ReasonInUse {
		t.Errorf("the rightful listener reports %+v", got)
	}
	dial(t, node, "tcp", address, verbline.PathTCP)
	if got := node.Stats().Fallbacks[0]; got.Reason != verbline.ReasonOtherUser {
		t.Errorf("fallback %+v", got)
	}
	// Once trusted, the same stranger is greeted, so it was the check that held.
	trusting := open(t, verbline.Config{SHMUsers: []string{"4001"}})
	dial(t, trusting, "tcp", address, verbline.PathTCP)
	if got := trusting.Stats().Fallbacks[0]; got.Reason == verbline.ReasonOtherUser {
		t.Errorf("fallback %+v", got)
	}
}

func TestStrangerBesideASocketFileGetsNoClients(t *testing.T) {
	name, node := filepath.Join(sharedFolder(t), "s"), open(t, verbline.Config{})
	listen(t, open(t, verbline.Config{Paths: []verbline.Path{verbline.PathUnix}}), "unix", name)
	start(t, as(4001), "VERBLINE_PATHS=tcp").expect(t, "listen unix "+name+".verbline", "listening")
	dial(t, node, "unix", name, verbline.PathUnix)
	if got := node.Stats().Fallbacks[0]; got.Reason != verbline.ReasonOtherUser {
		t.Errorf("fallback %+v", got)
	}
}

func TestStrangerSharesNoMemory(t *testing.T) {
	address, node := freeAddress(), open(t, verbline.Config{SHMUsers: []string{"4002"}})
	listen(t, node, "tcp", address)
	dial(t, node, "tcp", address, verbline.PathSHM)
	stranger := start(t, as(4001), "VERBLINE_SHM_USERS=0")
	stranger.expect(t, "dial tcp "+address, "tcp")
	start(t, as(4002), "VERBLINE_SHM_USERS=0").expect(t, "dial tcp "+address, "shm")

	// A segment has no name but those under /proc.
	segments, err := filepath.Glob(fmt.Sprintf("/proc/%d/map_files/*", os.Getpid()))
	check(t, err)
	tried := 0
	for _, segment := range segments {
		if target, _ := os.Readlink(segment); target == "/memfd:verbline (deleted)" {
			stranger.expect(t, "sh head -c1 "+segment, "failed")
			tried++
		}
	}
	if tried == 0 {
		t.Error("found no segment")
	}
}

func TestSocketFilePermissionsDecide(t *testing.T) {
	name := filepath.Join(sharedFolder(t), "s")
	listen(t, open(t, verbline.Config{}), "unix", name)
	member, stranger := start(t, as(4001, 5000)), start(t, as(4002))
	check(t, os.Chown(name, 0, 5000))
	for _, step := range []struct {
		mode             os.FileMode
		member, stranger string
	}{{0o600, "failed", "failed"}, {0o660, "shm", "failed"}, {0o666, "shm", "shm"}, {0o644, "failed", "failed"}} {
		check(t, os.Chmod(name, step.mode))
		member.expect(t, "dial unix "+name, step.member)
		stranger.expect(t, "dial unix "+name, step.stranger)
	}
}

func inUserNamespace(inside, outside int) syscall.SysProcAttr {
	ids := []syscall.SysProcIDMap{{ContainerID: inside, HostID: outside, Size: 1}}
	return syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS | syscall.CLONE_NEWNS,
		UidMappings: ids, GidMappings: ids,
		Credential: &syscall.Credential{Uid: uint32(inside), Gid: uint32(inside), NoSetGroups: true},
	}
}

func TestContainersOnOneNetworkShareMemory(t *testing.T) {
	address := freeAddress()
	server, client := start(t, inUserNamespace(0, 4001)), start(t, inUserNamespace(0, 4001))
	for _, p := range []*peer{server, client} {
		p.expect(t, "sh mount -t tmpfs -o ro,size=4k none /dev/shm", "")
	}
	server.expect(t, "listen tcp "+address, "listening")
	client.expect(t, "dial tcp "+address, "shm")
	start(t, inUserNamespace(0, 4002)).expect(t, "dial tcp "+address, "tcp")
}

// To a container that runs as nobody, every user outside looks like nobody too.
func TestUnmappedUserIsAStranger(t *testing.T) {
	address := freeAddress()
	start(t, inUserNamespace(65534, 4001)).expect(t, "listen tcp "+address, "listening")
	dial(t, open(t, verbline.Config{SHMUsers: []string{"4001"}}), "tcp", address, verbline.PathTCP)
}

func TestNetworkNamespacesStayApart(t *testing.T) {
	address, name, node := freeAddress(), filepath.Join(sharedFolder(t), "s"), open(t, verbline.Config{})
	listen(t, node, "tcp", address)
	listen(t, node, "unix", name)
	p := start(t, syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET})
	p.expect(t, "sh ip link set lo up", "")
	p.expect(t, "dial tcp "+address, "failed")
	p.expect(t, "listen tcp "+address, "listening")
	p.expect(t, "dial tcp "+address, "shm")
	if got := node.Stats().Paths[0].Accepts; got != 0 {
		t.Errorf("%d dials crossed into this namespace", got)
	}
	p.expect(t, "dial unix "+name, "shm")
}

func TestWildcardListenerTakesOnlyLocalAddresses(t *testing.T) {
	p := start(t, syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}, "VERBLINE_PATHS=shm")
	p.expect(t, "sh ip link set lo up; ip link add v0 type veth peer name v1; ip addr add 192.0.2.1/24 dev v0", "")
	p.expect(t, "listen tcp :7007", "listening")
	p.expect(t, "dial tcp 192.0.2.1:7007", "failed: dial tcp 192.0.2.1:7007: over shm: 192.0.2.1 is not on an interface")
	p.expect(t, "sh ip link set v0 up", "")
	p.expect(t, "dial tcp 192.0.2.1:7007", "shm")
	p.expect(t, "dial tcp 192.0.2.2:7007", "failed")
	p.expect(t, "listen tcp 127.0.0.1:7008", "listening")
	p.expect(t, "dial tcp 192.0.2.1:7008", "failed")

	// An address that has moved away no longer leads to its old listener.
	p.expect(t, "listen tcp 192.0.2.1:7009", "listening")
	p.expect(t, "dial tcp 192.0.2.1:7009", "shm")
	p.expect(t, "sh ip addr del 192.0.2.1/24 dev v0", "")
	p.expect(t, "dial tcp 192.0.2.1:7009", "failed")
}

func TestServerMayDropRootAfterListen(t *testing.T) {
	// In a process namespace of its own, the client cannot look the server up in /proc.
	for _, flags := range []uintptr{0, syscall.CLONE_NEWPID} {
		address, server, attr := freeAddress(), start(t, syscall.SysProcAttr{}), as(4001)
		attr.Cloneflags = flags
		client := start(t, attr)
		server.expect(t, "listen tcp "+address, "listening")
		client.expect(t, "dial tcp "+address, "tcp")
		server.expect(t, "setuid 4001", "done")
		client.expect(t, "dial tcp "+address, "shm")
	}
}

// A process that keeps dialling uses its sockets again, which must not outlast a change of who it is or where.
func TestRepeatedDialsFollowTheDialer(t *testing.T) {
	address, node := freeAddress(), open(t, verbline.Config{SHMUsers: []string{"0"}})
	start(t, syscall.SysProcAttr{}).expect(t, "listen tcp "+address, "listening")
	keepDialling := func() {
		for range 20 {
			check(t, dial(t, node, "tcp", address, verbline.PathSHM).Close())
		}
		time.Sleep(10 * time.Millisecond) // for the server to close its end
	}

	keepDialling()
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		if err := syscall.Unshare(syscall.CLONE_NEWNET); err != nil {
			panic(err)
		}
		_, err := (&verbline.Dialer{Node: node}).Dial("tcp", address)
		result <- err
	}()
	if err := <-result; !errors.Is(err, syscall.ENETUNREACH) {
		t.Errorf("a dial from another network namespace gives %v", err)
	}

	keepDialling()
	check(t, syscall.Seteuid(4001))
	defer func() { check(t, syscall.Seteuid(0)) }()
	dial(t, node, "tcp", address, verbline.PathTCP)
}
