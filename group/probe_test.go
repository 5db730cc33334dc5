package group

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
)

func TestWatchJudgesDials(t *testing.T) {
	dial := func(errs ...error) error { return &net.OpError{Op: "dial", Err: errors.Join(errs...)} }
	var (
		absent   = &verbline.PathError{Reason: verbline.ReasonNoListener, Err: syscall.ECONNREFUSED}
		busy     = &verbline.PathError{Reason: verbline.ReasonResources, Err: syscall.ECONNREFUSED}
		silent   = &verbline.PathError{Reason: verbline.ReasonFailed, Err: syscall.ETIMEDOUT}
		timedOut = dial(syscall.ETIMEDOUT)
	)
	// Each dial takes a third of the timeout, and only the last may end the rank.
	for name, c := range map[string]struct {
		dials []error
		want  error
	}{
		"refused by TCP":        {[]error{dial(syscall.ECONNREFUSED)}, mesh.ErrLeft},
		"no listener":           {[]error{dial(silent, absent)}, mesh.ErrLeft},
		"busy listener":         {[]error{dial(absent, busy), dial(busy), dial(busy), dial(busy, absent)}, nil},
		"silent over TCP":       {[]error{timedOut, timedOut, timedOut}, mesh.ErrDied},
		"silent on last path":   {[]error{dial(absent, silent), dial(absent, silent), dial(absent, silent)}, mesh.ErrDied},
		"success resets clock":  {[]error{timedOut, timedOut, nil, timedOut, timedOut}, nil},
		"refusal resets it too": {[]error{timedOut, timedOut, dial(busy), timedOut, timedOut, timedOut}, mesh.ErrDied},
	} {
		var s silence
		for i, err := range c.dials {
			var want error
			if i == len(c.dials)-1 {
				want = c.want
			}
			began := time.Unix(int64(i), 0)
			if got := s.judge(err, began, began.Add(time.Second), 3*time.Second); !errors.Is(got, want) {
				t.Errorf("%s: dial %d gives %v, want %v", name, i, got, want)
			}
		}
	}
}
