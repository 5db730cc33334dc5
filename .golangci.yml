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
        # Imports point one way: command, root, paths, drivers, leaves.
        shm:
          files: ["**/internal/shm/**", "**/internal/mesh/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - golang.org/x/
            - github.com/verbline/verbline/quota
            - github.com/verbline/verbline/internal/link
            - github.com/verbline/verbline/internal/pool
            - github.com/verbline/verbline/internal/wait
            - github.com/verbline/verbline/internal/units
        rdma:
          files: ["**/internal/rdma/**", "**/internal/cqpool/**", "**/internal/watch/**", "!$test"]
          deny:
            - {pkg: github.com/verbline/verbline$, desc: paths do not import the root}
            - {pkg: github.com/verbline/verbline/internal/shm, desc: paths know nothing of each other}
            - {pkg: github.com/verbline/verbline/internal/stream, desc: the connection sits above the paths}
            - {pkg: github.com/verbline/verbline/internal/verbs/, desc: the path is device-neutral}
        drivers:
          files: ["**/internal/verbs/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - golang.org/x/
            - github.com/verbline/verbline/internal/verbs
            - github.com/verbline/verbline/internal/hostaddr
            - github.com/verbline/verbline/internal/sys
            - github.com/verbline/verbline/internal/pool
            - github.com/verbline/verbline/internal/units
        leaves:
          files: ["**/internal/link/**", "**/internal/pool/**", "**/internal/wait/**", "**/internal/pmi/**", "${base-path}/quota/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - golang.org/x/
            - github.com/verbline/verbline/internal/wait
            - github.com/verbline/verbline/internal/units
        unsafe:
          files:
            - $all
            - "!$test"
            - "!**/internal/shm/**"
            - "!**/internal/mesh/**"
            - "!**/internal/pool/**"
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

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt]
