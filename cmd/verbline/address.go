package main

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/verbline/verbline"
)

// checkHostPort refuses, as a wrong call, an address that is not HOST:PORT.
func checkHostPort(addr string) error {
	if err := refuseURL(addr); err != nil {
		return err
	}
	_, port, err := net.SplitHostPort(addr)
	if err != nil || port == "" {
		return usagef("%q is not an address such as 192.0.2.7:9000, [::1]:9000 or :9000", addr)
	}
	if n, err := strconv.Atoi(port); err == nil && (n < 0 || n > 65535) {
		return usagef("port %d is not between 0 and 65535", n)
	}
	return nil
}

// networkOf takes an address with a slash for a socket file, and checks any other.
func networkOf(addr string) (string, error) {
	if strings.Contains(addr, "/") {
		return "unix", refuseURL(addr)
	}
	return "tcp", checkHostPort(addr)
}

var urlStart = regexp.MustCompile(`^\s*[A-Za-z][A-Za-z0-9+.-]*://`)

// refuseURL explains a URL that was given as an address, and says what to give in
// its place. It does not repeat the URL, which may hold a password.
func refuseURL(addr string) error {
	if !urlStart.MatchString(addr) {
		return nil
	}
	const refusal = "the address is a URL, but must be HOST:PORT or the path of a Unix socket"
	u, err := url.Parse(strings.TrimSpace(addr))
	switch {
	case err != nil:
	case u.Scheme == "unix" && u.Path != "":
		return usagef("%s; try %s", refusal, u.Host+u.Path)
	case u.Hostname() != "":
		port := cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme], "PORT")
		return usagef("%s; try %s", refusal, net.JoinHostPort(u.Hostname(), port))
	}
	return usagef("%s", refusal)
}

// listenOrDial returns the one address among --listen's value and args, or ""
// if there is none.
func listenOrDial(listen string, args []string) (string, error) {
	switch {
	case len(args) == 0:
		return listen, nil
	case listen != "":
		return "", usagef("give an address to dial or --listen, not both")
	case args[0] == "":
		return "", checkHostPort("")
	}
	return args[0], nil
}

// announce says where ln listens, and by which paths.
func announce(w io.Writer, ln net.Listener) {
	var live []string
	if ln, ok := ln.(*verbline.Listener); ok {
		for _, status := range ln.Paths() {
			if status.Live {
				live = append(live, status.Path.String())
			}
		}
	}
	fmt.Fprintf(w, "listening on %s over %s\n", clean(ln.Addr().String()), strings.Join(live, ", "))
}
