package doctor

import (
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"github.com/verbline/verbline/internal/envvar"
)

// System is what a bug report needs to say of a host. What cannot be read is empty.
type System struct {
	Verbline string   `json:"verbline"` // the command fills this in
	Kernel   string   `json:"kernel"`
	OS       string   `json:"os"`
	CPU      string   `json:"cpu"`
	CPUs     int      `json:"cpus"`
	Library  string   `json:"library"`  // the file of libibverbs, whose name has rdma-core's version
	Settings []string `json:"settings"` // the VERBLINE_ variables that are set, without secrets
}

// describeSystem must follow the use of the devices, which loads the library.
func describeSystem(environ []string) *System {
	return &System{
		Kernel:   readLine("/proc/sys/kernel/osrelease"),
		OS:       findIn("/etc/os-release", `(?m)^PRETTY_NAME="?([^"\n]*)`),
		CPU:      findIn("/proc/cpuinfo", `(?m)^model name\s*: (.*)`),
		CPUs:     runtime.NumCPU(),
		Library:  findIn("/proc/self/maps", `/(libibverbs\.so\S*)`),
		Settings: envvar.Settings(environ),
	}
}

// readLine returns the trimmed text of a small file, or "" if it cannot be read.
func readLine(elements ...string) string {
	text, _ := os.ReadFile(filepath.Join(elements...))
	return strings.TrimSpace(string(text))
}

// findIn returns what the pattern's one group first matches in a file.
func findIn(file, pattern string) string {
	if match := regexp.MustCompile(pattern).FindStringSubmatch(readLine(file)); match != nil {
		return match[1]
	}
	return ""
}

// identify fills in what sysfs says of an adapter. dir is the device's folder there.
func (d *Device) identify(dir string) {
	d.Firmware = readLine(dir, "fw_ver")
	if driver, err := os.Readlink(filepath.Join(dir, "device/driver")); err == nil {
		d.Driver = filepath.Base(driver)
	}
	model := []string{readLine(dir, "hca_type"), readLine(dir, "board_id")}
	if id := findIn(filepath.Join(dir, "device/uevent"), `(?m)^PCI_ID=(.*)`); id != "" {
		model = append(model, "PCI", strings.ToLower(id))
	}
	d.Model = strings.Join(strings.Fields(strings.Join(model, " ")), " ")
}
