version: "2"

run:
  build-tags: [kernel]
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usetesting
  settings:
    depguard:
      rules:
        library:
          files: ["$all", "!$test", "!${base-path}/cmd/**", "!**/prom/**", "!**/examples/**", "!**/integration/**"]
          list-mode: strict
          allow: ["$gostd", golang.org/x/, github.com/verbline/verbline]
        # Imports point down. The layers follow, from the bottom up, as docs/architecture.md draws them.
        # Leaves know nothing of connections.
        leaves:
          files: ["**/internal/report/**", "**/internal/units/**", "**/internal/hostaddr/**", "**/internal/envvar/**", "**/internal/roundtrip/**", "**/internal/pmi/**", "**/internal/wait/**", "**/internal/cgroup/**", "**/internal/sys/**", "**/internal/pool/**", "**/quota/*.go", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - &x golang.org/x/
            - &units github.com/verbline/verbline/internal/units
            - &quota github.com/verbline/verbline/quota
            - &cgroup github.com/verbline/verbline/internal/cgroup
            - &sys github.com/verbline/verbline/internal/sys
        # The contract between a connection and its path, and the table that shows connections.
        link:
          files: ["**/internal/link/**", "**/internal/conntable/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - *x
            - *sys
            - &wait github.com/verbline/verbline/internal/wait
        # Verbs and their drivers.
        drivers:
          files: ["**/internal/verbs/**", "**/internal/portaddr/**", "**/internal/rails/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - *x
            - *units
            - *sys
            - &roundtrip github.com/verbline/verbline/internal/roundtrip
            - &hostaddr github.com/verbline/verbline/internal/hostaddr
            - &pool github.com/verbline/verbline/internal/pool
            - &verbs github.com/verbline/verbline/internal/verbs$
            - &verbs-softroce-wire github.com/verbline/verbline/internal/verbs/softroce/wire
        # The links other than RDMA, and the mesh. They share no code.
        shm:
          files: ["**/internal/shm/**", "**/internal/mesh/**", "**/internal/socklink/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - *x
            - *units
            - *quota
            - *sys
            - *hostaddr
            - *pool
            - *wait
            - &report github.com/verbline/verbline/internal/report
            - &link github.com/verbline/verbline/internal/link
        # The RDMA engine knows no driver and no protocol.
        engine:
          files: ["**/internal/rdma/*.go", "**/internal/cqpool/**", "**/internal/watch/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - *x
            - *units
            - *quota
            - *cgroup
            - *sys
            - *hostaddr
            - *pool
            - *wait
            - *report
            - *link
            - *verbs
            - &cqpool github.com/verbline/verbline/internal/cqpool
            - &watch github.com/verbline/verbline/internal/watch
        # Protocols on an RDMA endpoint know nothing of each other.
        protocols:
          files: ["**/internal/rdma/*/*.go", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - *x
            - *units
            - *quota
            - *sys
            - *pool
            - *wait
            - *report
            - *link
            - *verbs
            - *roundtrip
            - &rdma github.com/verbline/verbline/internal/rdma$
            - github.com/verbline/verbline/internal/verbs/softroce # a tunnel is a software device
            - &rdma-tunnel github.com/verbline/verbline/internal/rdma/tunnel
            - &rdma-onesided github.com/verbline/verbline/internal/rdma/onesided
            - &rdma-immediate github.com/verbline/verbline/internal/rdma/immediate
        # The connection knows no path.
        connection:
          files: ["**/internal/stream/**", "!$test"]
          list-mode: strict
          allow: [$gostd, *x, *sys, *wait, *link]
        # Regions, access to those of a peer, leases and loans.
        memory:
          files: ["**/internal/region/**", "**/internal/remote/**", "**/internal/lease/**", "**/internal/loan/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - *x
            - *units
            - *quota
            - *sys
            - *pool
            - *wait
            - *link
            - &region github.com/verbline/verbline/internal/region
            - &lease github.com/verbline/verbline/internal/lease
        # Messages and remote memory on a connection.
        channel:
          files: ["**/internal/channel/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - *x
            - *units
            - *quota
            - *sys
            - *pool
            - *wait
            - *link
            - *region
            - *lease
            - &loan github.com/verbline/verbline/internal/loan
            - &stream github.com/verbline/verbline/internal/stream
            - &remote github.com/verbline/verbline/internal/remote
        # The public packages and the command may use all of that, but nothing that is only for tests.
        top:
          files: ["$all", "!$test", "!**/internal/testkit/**", "!**/integration/**"]
          deny:
            - {pkg: github.com/verbline/verbline/internal/testkit, desc: it must stay out of the binaries of users}
        # What is built on the public API does not reach below it for connections.
        clients:
          files: ["${base-path}/cmd/**", "**/call/**", "**/group/**", "**/prom/**", "**/examples/**", "**/internal/bench/**", "**/internal/selftest/**", "!$test"]
          deny:
            - {pkg: *stream, desc: use the public API}
            - {pkg: github.com/verbline/verbline/internal/channel, desc: use the public API}
            - {pkg: github.com/verbline/verbline/internal/shm, desc: use the public API}
        unsafe:
          files:
            - $all
            - "!$test"
            - "!**/internal/shm/**"
            - "!**/internal/mesh/**"
            - "!**/internal/pool/**"
            - "!**/internal/conntable/**"
            - "!**/internal/sys/**"
            - "!**/internal/wait/**"
            - "!**/internal/region/**"
            - "!**/internal/verbs/**"
          deny:
            - {pkg: unsafe, desc: only for packages that touch mapped memory or C}
  exclusions:
    presets: [std-error-handling]
    rules:
      - linters: [revive]
        text: QPs should be QPS # queue pairs, not queries a second
      - linters: [revive]
        text: dot-imports # the RDMA tests share one harness, testkit/rdmatest
        path: internal/rdma/.*_test\.go

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt]
