package verbs

// The range of path MTUs, and the bytes of an interface's MTU that the kernel
// sets aside for RoCE's headers.
const (
	MinMTU      = 256
	MaxMTU      = 4096
	RoCEHeaders = 96
)

// RoCEMTU returns the largest path MTU that fits an interface's MTU, or 0.
func RoCEMTU(interfaceMTU int) int {
	for mtu := MaxMTU; mtu >= MinMTU; mtu /= 2 {
		if mtu+RoCEHeaders <= interfaceMTU {
			return mtu
		}
	}
	return 0
}
