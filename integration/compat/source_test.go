//go:build linux

package compat

import (
	"go/ast"
	"go/parser"
	"go/token"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// source is the syntax of the module's files that go into the command or a
// public package.
type source []*ast.File

func parse(t *testing.T, tr tree) (s source) {
	const files = `{{if and .Module .Module.Main}}{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`
	shipped := slices.DeleteFunc(strings.Fields(tr.run(t, "go", "list", "./...")), regexp.MustCompile(`/(internal|examples)/`).MatchString)
	for name := range strings.Lines(tr.run(t, "go", append([]string{"list", "-deps", "-f", files}, shipped...)...)) {
		if name = strings.TrimSpace(name); name != "" {
			file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
			check(t, err)
			s = append(s, file)
		}
	}
	return s
}

func (s source) each(visit func(ast.Node)) {
	for _, file := range s {
		for node := range ast.Preorder(file) {
			visit(node)
		}
	}
}

// text returns the value of a string literal, and "" for any other node.
func text(node ast.Node) string {
	if literal, ok := node.(*ast.BasicLit); ok && literal != nil {
		value, _ := strconv.Unquote(literal.Value)
		return value
	}
	return ""
}

var variableName = regexp.MustCompile(`^(VERBLINE_[A-Z_]+|RANK|WORLD_SIZE|(MASTER|PMI|TORCHELASTIC)_[A-Z_]+|NO_COLOR|TERM)$`)

// variables lists the environment variables that the source names: its own, the
// launchers' and the terminal's.
func (s source) variables() (names []string) {
	s.each(func(node ast.Node) {
		if name := text(node); variableName.MatchString(name) {
			names = append(names, name)
		}
	})
	slices.Sort(names)
	return slices.Compact(names)
}

// A jsonStruct is a struct type that has JSON tags.
type jsonStruct struct {
	name   string
	fields []string
}

// within reports whether other has all of s's fields. Names of types do not
// matter, since internal ones may change.
func (s jsonStruct) within(other jsonStruct) bool {
	return !slices.ContainsFunc(s.fields, func(field string) bool { return !slices.Contains(other.fields, field) })
}

func (s source) jsonStructs() (structs []jsonStruct) {
	names := map[ast.Node]string{}
	s.each(func(node ast.Node) {
		switch node := node.(type) {
		case *ast.TypeSpec:
			names[node.Type] = node.Name.Name
		case *ast.StructType:
			found := jsonStruct{name: "struct " + names[node]}
			for _, field := range node.Fields.List {
				if name, _, _ := strings.Cut(reflect.StructTag(text(field.Tag)).Get("json"), ","); name != "" && name != "-" {
					found.fields = append(found.fields, name)
				}
			}
			if len(found.fields) > 0 {
				structs = append(structs, found)
			}
		}
	})
	return structs
}
