package main

import (
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

func TestMain(m *testing.M) { child.Main(m, main) }

func TestBothProtocolsAndAProxy(t *testing.T) {
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		back, front := exampletest.NewHost(path), exampletest.NewHost(path)
		server := "http://" + exampletest.Serve(t, back.Command(t, "serve", back.AnyPort())).Addr
		proxy := "http://" + exampletest.Serve(t, front.Command(t, "proxy", front.AnyPort(), server)).Addr
		over := " over " + path.String()

		exampletest.Expect(t, exampletest.NewHost(path).Command(t, "get", server), "served HTTP/1.1"+over)
		exampletest.Expect(t, exampletest.NewHost(path).Command(t, "get2", server), "served HTTP/2.0"+over)
		exampletest.Expect(t, exampletest.NewHost(path).Command(t, "get2", proxy), "reached"+over, "served HTTP/1.1"+over)
	})
}
