module github.com/verbline/verbline

go 1.26.0

// These versions are old on purpose: Go upgrades a program's dependencies to whatever its imports
// require. Raise one only when the code needs it. `make test-newest` tests with the newest.
require (
	github.com/prometheus/client_golang v1.17.0
	github.com/prometheus/procfs v0.11.1
	github.com/spf13/cobra v1.7.0
	golang.org/x/net v0.10.0
	golang.org/x/sys v0.22.0
	golang.org/x/term v0.8.0
)

require github.com/spf13/pflag v1.0.5

require (
	github.com/beorn7/perks v1.0.1 // indirect
	github.com/cespare/xxhash/v2 v2.2.0 // indirect
	github.com/golang/protobuf v1.5.3 // indirect
	github.com/inconshreveable/mousetrap v1.1.0 // indirect
	github.com/matttproud/golang_protobuf_extensions v1.0.4 // indirect
	github.com/prometheus/client_model v0.4.1-0.20230718164431-9a2bf3000d16 // indirect
	github.com/prometheus/common v0.44.0 // indirect
	google.golang.org/protobuf v1.31.0 // indirect
)
