package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

func TestMain(m *testing.M) { child.Main(m, main) }

func TestOnlyAKnownClientIsServed(t *testing.T) {
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		host := exampletest.NewHost(path)
		ca := issue(t, "authority", nil)
		own := issue(t, "server", ca, host.Addr.AsSlice())
		server := exampletest.Serve(t, host.Command(t, ca.file, own.file, own.file, "serve", host.AnyPort()))
		url := "https://" + server.Addr

		known := issue(t, "alice", ca)
		exampletest.Expect(t, exampletest.NewHost(path).Command(t, ca.file, known.file, known.file, "get", url),
			"TLS over "+path.String(), `hello "alice", by HTTP/2.0`)

		unknown := issue(t, "bob", nil)
		if output, err := exampletest.NewHost(path).Command(t, ca.file, unknown.file, unknown.file, "get", url).CombinedOutput(); err == nil {
			t.Fatalf("a client of another authority got %s", output)
		}
		server.Stderr.Await(t, "TLS handshake error")
	})
}

type identity struct {
	cert *x509.Certificate
	key  ed25519.PrivateKey
	file string // holds both
}

// issue makes an identity that parent has signed, or else a new authority.
func issue(t *testing.T, name string, parent *identity, ips ...net.IP) *identity {
	public, key, keyErr := ed25519.GenerateKey(nil)
	id := &identity{key: key, file: filepath.Join(t.TempDir(), name+".pem"), cert: &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: ips, NotAfter: time.Now().Add(time.Hour),
		IsCA: parent == nil, BasicConstraintsValid: true,
	}}
	if parent == nil {
		parent = id
	}
	certBytes, certErr := x509.CreateCertificate(rand.Reader, id.cert, parent.cert, public, parent.key)
	keyBytes, marshalErr := x509.MarshalPKCS8PrivateKey(key)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certBytes}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyBytes})...)
	if err := errors.Join(keyErr, certErr, marshalErr, os.WriteFile(id.file, text, 0o600)); err != nil {
		t.Fatal(err)
	}
	return id
}
