package verbline_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/verbline/verbline"
)

func Example() {
	l, err := verbline.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "hello")
	})}
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{DialContext: verbline.DialContext}}
	response, err := client.Get("http://" + l.Addr().String())
	if err != nil {
		log.Print(err)
		return
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	fmt.Printf("%s\n", body)
	// Output: hello
}

// A dialer that does not allow TCP fails, and says why.
func ExampleDialer() {
	d := verbline.Dialer{
		Paths: []verbline.Path{verbline.PathSHM},
		Net:   &net.Dialer{Timeout: 5 * time.Second},
	}
	_, err := d.Dial("tcp", "127.0.0.1:1")
	if why, ok := errors.AsType[*verbline.PathError](err); ok {
		fmt.Println("could not connect over", why.Path)
	}
	// Output: could not connect over shm
}

// A Feed says why a dial could not use a path.
func ExampleNode_Events() {
	node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{verbline.PathSHM, verbline.PathTCP}})
	if err != nil {
		log.Fatal(err)
	}
	defer node.Close()
	feed := node.Events()

	plain, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Print(err)
		return
	}
	defer plain.Close()
	conn, err := (&verbline.Dialer{Node: node}).DialContext(context.Background(), "tcp", plain.Addr().String())
	if err != nil {
		log.Print(err)
		return
	}
	defer conn.Close()

	event := <-feed.C
	fmt.Println(event.Kind, "from", event.Path, "to", verbline.PathOf(conn))
	// Output: fallback from shm to tcp
}
