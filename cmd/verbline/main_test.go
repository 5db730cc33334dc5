package main

import (
	"bytes"
	"runtime"
	"strings"
	"testing"
)

func TestVersionComesFromTheBuild(t *testing.T) {
	spawn(t, nil, "--version").Wait().Expect(t, 0, "verbline ", runtime.Version(), runtime.GOARCH)
}

func TestWrongCalls(t *testing.T) {
	for _, args := range [][]string{{"--no-such-flag"}, {"no-such-command"}, {"completion", "bash", "extra"}} {
		if o := execute(t, args...).Expect(t, exitUsage, "--help"); o.Stdout != "" {
			t.Errorf("%v wrote %q to standard output", args, o.Stdout)
		}
	}
}

func TestErrorsCarryNoControlCharacters(t *testing.T) {
	execute(t, "--a\x1b[2Jb").Expect(t, exitUsage, `--a\x1b[2Jb`)
}

func TestCompletion(t *testing.T) {
	for _, words := range [][]string{{"cat"}, {"ss", "--port"}, {"bench", "--path"}} {
		execute(t, append(append([]string{"__complete"}, words...), "")...).Expect(t, 0, "ShellCompDirectiveNoFileComp")
	}
	execute(t, "__complete", "bench", "--path", "").Expect(t, 0, "shm")
	for _, shell := range []string{"bash", "zsh", "fish"} {
		execute(t, "completion", shell).Expect(t, 0, "__complete")
	}
}

func TestEveryCommandHasHelpWithExamples(t *testing.T) {
	for _, cmd := range commands() {
		execute(t, cmd.Name(), "--help").Expect(t, 0, "Examples:", "verbline "+cmd.Name())
	}
}

func TestTableAlignsColouredCells(t *testing.T) {
	colour := palette(true)
	tab := newTable("PATH", ">TIME", "")
	tab.add(colour.green("shm"), "312 ns", "fast")
	tab.add("socket", "24.1 µs")
	var out bytes.Buffer
	must(t, tab.write(&out))
	want := strings.Join([]string{
		"PATH       TIME",
		"\x1b[32mshm\x1b[0m      312 ns  fast",
		"socket  24.1 µs",
		"",
	}, "\n")
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
}

func TestClean(t *testing.T) {
	if got, want := clean("µ \x1b[0m\r\n\u009b\u202e\xff"), `µ \x1b[0m\r\n\u009b\u202e`+"\ufffd"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
