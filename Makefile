# `make help` lists the targets. Only `test`, `test-newest`, `cross`, `fuzz` and `soak` need nothing but Go;
# .ci/setup installs what the others need on Debian 12.

DURATION ?= 10m
FUZZTIME ?= 2m
MODULES := . integration
# The packages whose code or tests import internal/wait, directly or not.
POLLING = $$(go list -test -f '{{$$p := .ForTest}}{{if $$p}}{{range .Deps}}{{$$p}} {{.}}{{"\n"}}{{end}}{{end}}' ./... | \
	awk '$$2 ~ /internal\/wait$$/ {print $$1}' | sort -u) ./internal/wait

.PHONY: help test race lint lint-scripts cross test-procs test-newest fuzz test-compat test-integration test-kernel test-kernel-siw test-kernel-long test-arm64 soak compare dist test-dist ci

# The suites compete for cores, and the guests' timers notice.
.NOTPARALLEL:

help: ## this list
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-18s %s\n", $$1, $$2}' Makefile

test: ## the tests that need only Go
	go test ./...

race: ## the same tests under the race detector
	go test -race ./...

# The waiting policy takes other branches with one processor, and with many.
test-procs: ## the tests of the packages that poll, at GOMAXPROCS 1 and 16
	for procs in 1 16; do GOMAXPROCS=$$procs go test -count=1 -p 2 -parallel 2 $(POLLING) || exit; done

# go.mod requires old versions, so as not to upgrade those of its users. integration/go.mod has the newest.
test-newest: ## the tests of prom and the command, with the newest versions of their dependencies
	go -C integration test github.com/verbline/verbline/prom github.com/verbline/verbline/cmd/verbline

fuzz: ## every fuzzer for FUZZTIME each, such as FUZZTIME=10s; ONLY=regexp picks some
	scripts/fuzz $(FUZZTIME) '$(ONLY)'

lint: ## gofmt, go vet and golangci-lint on both modules, tests included
	@unformatted=$$("$$(go env GOROOT)/bin/gofmt" -l .) && test -z "$$unformatted" || \
		{ echo "run gofmt -w on: $$unformatted" >&2; exit 1; }
	for module in $(MODULES); do go -C $$module vet -tags kernel ./... || exit; done
	lint=$$(.ci/tool golangci-lint) && for module in $(MODULES); do (cd $$module && "$$lint" run ./...) || exit; done

lint-scripts: ## shellcheck on the scripts, and actionlint on the workflow
	shellcheck $$(grep -rl '^#!/usr/bin/env bash' .ci packaging scripts)
	lint=$$(.ci/tool actionlint) && "$$lint"

cross: ## build without cgo: for this system, linux/arm64, darwin and windows
	CGO_ENABLED=0 go build ./...
	CGO_ENABLED=0 GOOS=linux GOARCH=arm64 go build ./...
	CGO_ENABLED=0 GOOS=darwin GOARCH=arm64 go build ./...
	CGO_ENABLED=0 GOOS=windows GOARCH=amd64 go build ./...

test-integration: ## the tests that need root or other programs; uses sudo
	go -C integration test -exec '"$(CURDIR)/.ci/as-root"' $$(go -C integration list ./... | grep -v /compat)

# Most of these tests wait for an idle connection to shrink, so several run at once.
test-compat: ## this tree against each release in integration/compat/releases.txt
	go -C integration test -count=1 -parallel=8 ./compat

test-kernel: ## the tests on the kernel's RDMA stack, in two guests
	scripts/test-kernel

# The suites of the driver, of connections and of Channels, and files through `verbline cat`.
test-kernel-siw: ## the main kernel tests on Soft-iWARP
	GUEST_DRIVER=siw scripts/test-kernel -run 'Kernel(Suite|Conformance|TwoHosts|RemoteAccess|Cat)$$' \
		./internal/verbs/ibverbs ./internal/rdma ./internal/channel ./integration/kernel

test-kernel-long: test-kernel-siw ## those, then every kernel test with the long cases, then every one on Linux 6.1
	VERBLINE_TEST_LONG=1 scripts/test-kernel
	KERNEL_PACKAGE=linux-image-amd64 scripts/test-kernel

# qemu-user ignores the request to free pages, and the search of a model does not depend on the CPU.
# qemu-user frees no pages, cannot start the test binary again, and on amd64 lets a load-acquire pass a store-release.
test-arm64: ## the shared-memory tests built for arm64, under qemu-user
	CGO_ENABLED=0 GOARCH=arm64 go test -vet=off -exec qemu-aarch64 -skip 'GrowAndShrink|GivesItsRingsBack|ShortOfAddressSpace|NeverMissEachOther|Interleaving' ./internal/shm ./internal/mesh

soak: ## traffic and churn for DURATION, such as DURATION=8h
	go -C integration test ./soak -run TestSoak -soak=$(DURATION) -timeout 0

compare: ## measure beside other transports; ARGS=-h lists the options
	go -C integration run ./compare $(ARGS)

dist: ## archives and Debian packages for linux/amd64 and arm64, in dist/
	packaging/build

test-dist: dist ## use the archives, the package, go install and an import, outside the checkout
	packaging/try

ci: ## install what is missing and run every check
	.ci/run
