package main

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

func TestMain(m *testing.M) { child.Main(m, main) }

func TestServesBothProtocolsOnOnePort(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the software device needs Linux")
	}
	folder, host := t.TempDir(), exampletest.NewHost(verbline.PathRDMA)
	if err := os.WriteFile(filepath.Join(folder, "file"), []byte("content"), 0o644); err != nil {
		t.Fatal(err)
	}
	url := "http://" + exampletest.Serve(t, host.Command(t, host.AnyPort(), folder)).Addr + "/file"
	node := exampletest.NewHost(verbline.PathRDMA).Node(t)
	for _, protocol := range []verbline.Protocol{verbline.ProtocolRsocket, verbline.ProtocolVerbline} {
		body, path, err := exampletest.Get(t.Context(), &verbline.Dialer{Node: node, Protocol: protocol}, url)
		if body != "content" || path != verbline.PathRDMA {
			t.Errorf("%v: got %q over %v, %v", protocol, body, path, err)
		}
	}
}
