//go:build linux

// Package programs tries the command and the examples where that takes root,
// curl or a gibibyte.
package programs

import (
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

// build compiles a program of the root module to where any user can run it.
func build(t *testing.T, pkg string) string {
	t.Helper()
	dir := t.TempDir()
	binary := filepath.Join(dir, filepath.Base(pkg))
	exampletest.Expect(t, exec.Command("go", "-C", "../..", "build", "-buildvcs=false", "-o", binary, pkg))
	for _, path := range []string{filepath.Dir(dir), dir, binary} {
		must(t, os.Chmod(path, 0o755))
	}
	return binary
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCatMovesAGibibyte(t *testing.T) {
	command := build(t, "./cmd/verbline")
	file, err := os.Create(filepath.Join(t.TempDir(), "data"))
	must(t, err)
	defer file.Close()
	want := sha256.New()
	_, err = io.CopyN(io.MultiWriter(file, want), rand.NewChaCha8([32]byte{}), 1<<30)
	must(t, err)

	for path, env := range map[string][]string{"shm": nil, "tcp": {"VERBLINE_PATHS=tcp"}} {
		t.Run(path, func(t *testing.T) {
			host, got := exampletest.NewHost(verbline.PathSHM), sha256.New()
			receiver := host.Program(t, command, "cat", "--listen", host.AnyPort())
			receiver.Stdout = got
			server := exampletest.Serve(t, receiver)

			sender := host.Program(t, command, "cat", server.Addr)
			sender.Stdin, sender.Env = file, append(sender.Env, env...)
			_, err := file.Seek(0, io.SeekStart)
			must(t, err)
			exampletest.Expect(t, sender, "over "+path)
			server.Wait().Expect(t, 0)
			if sum(got) != sum(want) {
				t.Errorf("checksum %s, want %s", sum(got), sum(want))
			}
		})
	}
}

func sum(h hash.Hash) string { return fmt.Sprintf("%x", h.Sum(nil)) }

func TestPlainAndVerblineEndsMix(t *testing.T) {
	example := build(t, "./examples/http")
	host := exampletest.NewHost(verbline.PathSHM) // that is, no setting
	url := "http://" + exampletest.Serve(t, host.Program(t, example, "serve", host.AnyPort())).Addr
	curl := func(args ...string) *exec.Cmd {
		return host.Program(t, "curl", append([]string{"--disable", "--noproxy", "*", "--silent", "--show-error", "--fail"}, args...)...)
	}
	exampletest.Expect(t, curl(url), "served HTTP/1.1 over tcp")
	exampletest.Expect(t, curl("--http2-prior-knowledge", url), "served HTTP/2.0 over tcp")
	exampletest.Expect(t, host.Program(t, example, "get", url), "served HTTP/1.1 over shm")

	plain := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "plain server") }))
	defer plain.Close()
	exampletest.Expect(t, host.Program(t, example, "get", plain.URL), "plain server")
}

func TestSidecarUnderAnotherUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Fatal("this test needs root, to run as two other users")
	}
	example := build(t, "./examples/sidecar")
	const sidecar, program = 61001, 61002
	trusts := func(uid int) []string { return []string{"-peer", fmt.Sprint(uid)} }
	for _, c := range []struct {
		name           string
		settings, want verbline.Path
		server, client []string
	}{
		{"each names the other", verbline.PathSHM, verbline.PathSHM, trusts(program), trusts(sidecar)},
		{"only the sidecar does", verbline.PathSHM, verbline.PathTCP, trusts(program), nil},
		{"only the program does", verbline.PathSHM, verbline.PathTCP, nil, trusts(sidecar)},
		{"rdma needs neither", verbline.PathRDMA, verbline.PathRDMA, nil, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			as := func(uid uint32, host exampletest.Host, args ...string) *exec.Cmd {
				cmd := host.Program(t, example, args...)
				cmd.Dir = "/"
				cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
				return cmd
			}
			host := exampletest.NewHost(c.settings)
			server := exampletest.Serve(t, as(sidecar, host, append(c.server, "-listen", host.AnyPort())...))
			exampletest.Expect(t, as(program, exampletest.NewHost(c.settings), append(c.client, server.Addr)...),
				fmt.Sprintf("user %d answers over %s", sidecar, c.want))
		})
	}
}
