package doctor

import (
	"slices"
	"strings"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/envvar"
)

func checkVariables(environ []string) (checks []Check) {
	for _, name := range envvar.Unknown(environ) {
		checks = append(checks, check("settings", Warning, "%s is set, but Verbline has no such variable; did you mean %s?", name, envvar.Nearest(name)))
	}
	return checks
}

func checkRetries(config verbline.Config) (checks []Check) {
	const full = 7
	if n := *config.RetryCount; n < full {
		checks = append(checks, check("settings", Warning,
			"with a retry count of %d, congestion can end a connection; unset VERBLINE_RETRY_COUNT", n))
	}
	if n := *config.RNRRetryCount; n < full {
		checks = append(checks, check("settings", Warning,
			"with an RNR retry count of %d, a peer that pauses can lose its connection; unset VERBLINE_RNR_RETRY_COUNT", n))
	}
	return checks
}

// asksForIWARP reports whether the settings let programs use iWARP devices.
func (e *exam) asksForIWARP() bool { return e.config.IWARP || !e.allows(verbline.PathTCP) }

// checkIWARP says how to ask for iWARP, and what asking for it beside TCP requires.
func (e *exam) checkIWARP() []Check {
	var devices []string
	for _, d := range slices.DeleteFunc(slices.Clone(e.Devices), func(d Device) bool { return d.Transport != iWARP }) {
		devices = append(devices, d.Name)
	}
	names := strings.Join(devices, ", ")
	switch {
	case names == "":
		return nil
	case !e.asksForIWARP():
		return []Check{check("iwarp", Warning, "programs do not use %s, because iWARP shares its ports with TCP and must be asked for; "+
			"set VERBLINE_PATHS=rdma at both ends to use it with no fallback; "+
			"or set VERBLINE_IWARP=1 to keep TCP too, and run iwpmd on every host", names)}
	case e.allows(verbline.PathTCP):
		return []Check{check("iwarp", Note, "programs use %s beside TCP, as VERBLINE_IWARP asks; "+
			"run iwpmd on every host that they dial, or its TCP servers receive iWARP's handshake", names)}
	case e.allows(verbline.PathSHM):
		return []Check{check("iwarp", Note, "programs use %s, but a listener that allows shm holds its TCP port, which siw and erdma need; "+
			"if a server does not listen over rdma, give it VERBLINE_PATHS=rdma", names)}
	}
	return []Check{check("iwarp", OK, "programs use %s, since VERBLINE_PATHS leaves out tcp", names)}
}
