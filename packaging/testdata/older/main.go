// Command older is what packaging/try builds in a module that already requires an old client_golang.
package main

import (
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/prom"
)

func main() {
	node, err := verbline.Default()
	if err != nil {
		log.Fatal(err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(prom.NewCollector(node))
	families, err := registry.Gather()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(families[0].GetName())
}
