package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/prom"
)

// printSettings tries values of every type in each variable. For each one that
// Open accepts, it prints the fields of the Config that it changed.
func printSettings(variables []string) {
	defaults := get(settings())
	for _, variable := range variables {
		for _, value := range []string{"3", "0x10", "8k", "128KiB", "2s", "127.0.0.9", "tcp,shm", "root", "shm conn=1"} {
			must(os.Setenv(variable, value))
			changed, err := settings()
			if err != nil && strings.Contains(err.Error(), variable) {
				continue
			}
			must(err)
			for field, now := range changed {
				if string(now) != string(defaults[field]) {
					fmt.Printf("%s=%s sets %s to %s\n", variable, value, field, now)
				}
			}
		}
		must(os.Unsetenv(variable))
	}
}

// settings returns the fields of a new Node's Config.
func settings() (fields map[string]json.RawMessage, err error) {
	node, err := verbline.Open(verbline.Config{})
	if err != nil {
		return nil, err
	}
	defer node.Close()
	err = json.Unmarshal(get(json.Marshal(node.Config())), &fields)
	return fields, err
}

// printMetrics prints the name and the labels of each metric.
func printMetrics() {
	descriptions := make(chan *prometheus.Desc)
	go func() {
		defer close(descriptions)
		prom.NewCollector(get(verbline.Default())).Describe(descriptions)
	}()
	parts := regexp.MustCompile(`fqName: "(\w+)".*variableLabels: ({.*?})`)
	for description := range descriptions {
		fmt.Println(parts.FindStringSubmatch(description.String())[1:])
	}
}
