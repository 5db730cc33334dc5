package channel_test

import "testing"

// suite is what holds on every path.
var suite = []struct {
	name string
	body func(*testing.T, path)
}{
	{"Mode", testMode},
	{"Sizes", testSizes},
	{"SmallFragments", testSmallFragments},
	{"Maximum", testMaximum},
	{"ManyGoroutines", testManyGoroutines},
	{"CancelledSend", testCancelledSend},
	{"CancelledRecv", testCancelledRecv},
	{"RecvEndsBeforeLaterMessage", testRecvEndsBeforeLaterMessage},
	{"SlowReader", testSlowReader},
	{"Loans", testLoans},
	{"Close", testClose},
	{"CloseRaces", testCloseRaces},
	{"ReadWrite", testReadWrite},
	{"Ranges", testRanges},
	{"Atomics", testAtomics},
	{"Checks", testChecks},
	{"Revoke", testRevoke},
	{"CancelledAccess", testCancelledAccess},
}

func runSuite(t *testing.T, p path) {
	for _, c := range suite {
		t.Run(c.name, func(t *testing.T) { c.body(t, p) })
	}
}

func TestSuite(t *testing.T) { each(t, allPaths(), runSuite) }

func TestSuiteOnAdapterProfiles(t *testing.T) { each(t, adapterPaths(), runSuite) }
