package roundtrip

import (
	"testing"
	"time"
)

func TestTimeout(t *testing.T) {
	const ms = time.Millisecond
	var e Estimator
	for _, step := range []struct {
		what string
		do   func()
		want time.Duration
	}{
		{"the first sample", func() { e.Sample(8 * ms) }, 24 * ms},
		{"a slower one", func() { e.Sample(16 * ms) }, 29 * ms},
		{"backing off", e.BackOff, 58 * ms},
		{"steady samples", func() {
			for range 500 {
				e.Sample(9 * ms)
			}
		}, 11 * ms},
	} {
		if step.do(); e.Timeout(2*ms) != step.want {
			t.Errorf("after %s the timeout is %v, want %v", step.what, e.Timeout(2*ms), step.want)
		}
	}
}
