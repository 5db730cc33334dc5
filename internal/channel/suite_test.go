package channel_test

import "testing"

type suiteCase struct {
	name string
	body func(*testing.T, path)
}

// suite is what holds on every path.
var suite = append([]suiteCase{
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
	{"Ending", testEnding},
	{"LoansOutliveBothEnds", testLoansOutliveBothEnds},
}, storeSuite...)

// storeSuite also holds while the link is replaced.
var storeSuite = []suiteCase{
	{"Parts", testParts},
	{"ManyLoans", testManyLoans},
	{"LoanSizes", testLoanSizes},
	{"LoanMisuse", testLoanMisuse},
	{"CancelledLoan", testCancelledLoan},
	{"Leases", testLeases},
	{"LeaseChecks", testLeaseChecks},
	{"EndFencesAccess", testEndFencesAccess},
	{"WriteNotify", testWriteNotify},
	{"Started", testStarted},
	{"Calls", testCalls},
}

func runSuite(t *testing.T, p path) {
	for _, c := range suite {
		t.Run(c.name, func(t *testing.T) { c.body(t, p) })
	}
}

func TestSuite(t *testing.T) { each(t, allPaths(), runSuite) }

func TestSuiteOnAdapterProfiles(t *testing.T) { each(t, adapterPaths(), runSuite) }
