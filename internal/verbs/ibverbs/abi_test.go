//go:build kernel && linux && cgo

package ibverbs

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
)

// claims is a C file of statements for the compiler to check.
type claims struct{ strings.Builder }

func (c *claims) that(format string, args ...any) {
	claim := fmt.Sprintf(format, args...)
	fmt.Fprintf(c, "_Static_assert(%s, %q);\n", claim, claim)
}

func (c *claims) field(cType, name string, offset, size any) {
	c.that("offsetof(%s, %s) == %v && SIZE(%[1]s, %[2]s) == %[4]v", cType, name, offset, size)
}

// header claims that abi.h agrees with infiniband/verbs.h.
func (c *claims) header(t *testing.T) {
	text := string(must(os.ReadFile("abi.h")))
	library := strings.Index(text, "// The library allocates")
	member := regexp.MustCompile(`(?m)^\t(?:.*\(\*(\w+)\).*|.*[ *](\w+)(?:\[\d+\])?);$`)
	structs := regexp.MustCompile(`(?ms)^struct vl_(\w+) \{$(.*?)^\};`).FindAllStringSubmatchIndex(text, -1)
	if len(structs) < 18 {
		t.Fatalf("found only %d structs in abi.h", len(structs))
	}
	same := func(name, field string) {
		ours := "struct vl_" + name
		c.field("struct ibv_"+name, field, fmt.Sprintf("offsetof(%s, %s)", ours, field), fmt.Sprintf("SIZE(%s, %s)", ours, field))
	}
	for _, at := range structs {
		name := text[at[2]:at[3]]
		if at[0] < library {
			c.that("sizeof(struct vl_%s) >= sizeof(struct ibv_%[1]s)", name)
		}
		for _, m := range member.FindAllStringSubmatch(text[at[4]:at[5]], -1) {
			if field := m[1] + m[2]; !strings.HasPrefix(field, "skip") {
				same(name, field)
			}
		}
	}
	for _, field := range strings.Fields("rdma.remote_addr rdma.rkey atomic.remote_addr atomic.compare_add atomic.swap atomic.rkey") {
		same("send_wr", "wr."+field)
	}
	c.that("sizeof(struct vl_wc) == sizeof(struct ibv_wc)") // polled as an array
	for _, m := range regexp.MustCompile(`VL_(\w+) =`).FindAllStringSubmatch(text, -1) {
		c.that("(int)VL_%s == (int)IBV_%[1]s", m[1])
	}
}

// batches claims that shim.h lays out the structs of package verbs.
func (c *claims) batches() {
	for cType, s := range map[string]struct {
		value  any
		fields string
	}{
		"vl_send":       {verbs.SendRequest{}, "id=ID addr=Local.Addr length=Local.Length lkey=Local.LKey opcode=Opcode flags=Flags remote_addr=RemoteAddr compare_add=CompareAdd swap=Swap rkey=RKey immediate=Immediate unhurried=Unhurried"},
		"vl_recv":       {verbs.RecvRequest{}, "id=ID addr=Local.Addr length=Local.Length lkey=Local.LKey"},
		"vl_completion": {verbs.Completion{}, "id=ID qp=QP length=Length status=Status vendor=Vendor immediate=Immediate has_immediate=HasImmediate"},
	} {
		for pair := range strings.FieldsSeq(s.fields) {
			name, path, _ := strings.Cut(pair, "=")
			goType, offset := reflect.TypeOf(s.value), uintptr(0)
			for step := range strings.SplitSeq(path, ".") {
				field, _ := goType.FieldByName(step)
				goType, offset = field.Type, offset+field.Offset
			}
			c.field(cType, name, offset, goType.Size())
		}
	}
}

// commands claims that cmabi_linux.go agrees with rdma/rdma_user_cm.h.
func (c *claims) commands() {
	for name, value := range map[string]any{
		"rdma_ucm_cmd_hdr": header{}, "rdma_ucm_create_id": createID{}, "rdma_ucm_destroy_id": request{},
		"rdma_ucm_query": request{}, "rdma_ucm_init_qp_attr": request{}, "rdma_ucm_listen": plainRequest{},
		"rdma_ucm_resolve_route": plainRequest{}, "rdma_ucm_notify": plainRequest{}, "rdma_ucm_bind": bind{},
		"rdma_ucm_resolve_addr": resolveAddr{}, "rdma_ucm_query_addr_resp": queryAddrResp{},
		"rdma_ucm_conn_param": connParam{}, "rdma_ucm_connect": connect{}, "rdma_ucm_accept": accept{},
		"rdma_ucm_reject": reject{}, "rdma_ucm_set_option": setOption{}, "rdma_ucm_event_resp": eventResp{},
		"rdma_ucm_migrate_id": request{}, "rdma_ucm_ece": ece{}, "ib_uverbs_qp_attr": qpAttr{},
	} {
		goType := reflect.TypeOf(value)
		c.that("sizeof(struct %s) == %d", name, goType.Size())
		for field := range goType.Fields() {
			if tag := field.Tag.Get("c"); tag != "" {
				c.field("struct "+name, tag, field.Offset, field.Type.Size())
			}
		}
	}
}

func (c *claims) constants() {
	for prefix, values := range map[string]map[string]any{
		"RDMA_USER_CM_CMD_": {
			"CREATE_ID": cmdCreateID, "DESTROY_ID": cmdDestroyID, "RESOLVE_ROUTE": cmdResolveRoute, "CONNECT": cmdConnect,
			"LISTEN": cmdListen, "ACCEPT": cmdAccept, "REJECT": cmdReject, "DISCONNECT": cmdDisconnect,
			"INIT_QP_ATTR": cmdInitQPAttr, "GET_EVENT": cmdGetEvent, "SET_OPTION": cmdSetOption, "NOTIFY": cmdNotify,
			"QUERY": cmdQuery, "MIGRATE_ID": cmdMigrateID, "BIND": cmdBind, "RESOLVE_ADDR": cmdResolveAddr,
		},
		"RDMA_": {"PS_TCP": portSpaceTCP, "OPTION_ID_TOS": optionTOS, "OPTION_ID_AFONLY": optionFamilyOnly, "OPTION_ID_ACK_TIMEOUT": optionAckTimeout},
		"IBV_": {
			"ACCESS_LOCAL_WRITE": verbs.LocalWrite, "ACCESS_REMOTE_WRITE": verbs.RemoteWrite, "ACCESS_REMOTE_READ": verbs.RemoteRead,
			"ACCESS_RELAXED_ORDERING": verbs.RelaxedOrdering,
			"ACCESS_REMOTE_ATOMIC":    verbs.RemoteAtomic, "WR_RDMA_WRITE": verbs.Write, "WR_RDMA_WRITE_WITH_IMM": verbs.WriteImmediate, "WR_SEND": verbs.Send, "WR_RDMA_READ": verbs.Read,
			"WR_ATOMIC_CMP_AND_SWP": verbs.CompareSwap, "WR_ATOMIC_FETCH_AND_ADD": verbs.FetchAdd, "SEND_FENCE": verbs.Fence,
			"SEND_SIGNALED": verbs.Signaled, "SEND_INLINE": verbs.Inline, "QPS_INIT": verbs.StateInit, "QPS_RTR": verbs.StateRTR,
			"QPS_RTS": verbs.StateRTS, "QPS_ERR": verbs.StateError, "MTU_256": mtuCode(256), "MTU_4096": mtuCode(4096),
		},
		"IBV_QP_": {
			"STATE": verbs.AttrState, "ACCESS_FLAGS": verbs.AttrAccess, "PKEY_INDEX": verbs.AttrPKeyIndex, "PORT": verbs.AttrPort,
			"AV": verbs.AttrPath, "PATH_MTU": verbs.AttrPathMTU, "TIMEOUT": verbs.AttrAckTimeout, "RETRY_CNT": verbs.AttrRetryCount,
			"RNR_RETRY": verbs.AttrRNRRetryCount, "RQ_PSN": verbs.AttrRecvPSN, "MAX_QP_RD_ATOMIC": verbs.AttrInitiatorDepth,
			"MIN_RNR_TIMER": verbs.AttrRNRTimer, "SQ_PSN": verbs.AttrSendPSN, "MAX_DEST_RD_ATOMIC": verbs.AttrResponderResources,
			"DEST_QPN": verbs.AttrPeerQP,
		},
		"IBV_WC_": {
			"LOC_LEN_ERR": verbs.LocalLengthError, "LOC_QP_OP_ERR": verbs.LocalQPError, "LOC_PROT_ERR": verbs.LocalProtectionError,
			"WR_FLUSH_ERR": verbs.Flushed, "BAD_RESP_ERR": verbs.BadResponse, "LOC_ACCESS_ERR": verbs.LocalAccessError,
			"REM_INV_REQ_ERR": verbs.RemoteInvalidRequest, "REM_ACCESS_ERR": verbs.RemoteAccessError, "REM_OP_ERR": verbs.RemoteOperationError,
			"RETRY_EXC_ERR": verbs.RetryExceeded, "RNR_RETRY_EXC_ERR": verbs.RNRRetryExceeded, "REM_ABORT_ERR": verbs.RemoteAborted,
			"FATAL_ERR": verbs.FatalError, "RESP_TIMEOUT_ERR": verbs.ResponseTimeout, "GENERAL_ERR": verbs.GeneralError,
		},
	} {
		for name, value := range values {
			c.that("%s%s == %d", prefix, name, value)
		}
	}
	for event := verbs.CQError; event <= verbs.WQFatal; event++ {
		c.that("IBV_EVENT_%s == %[1]d", event)
	}
}

func TestKernelABI(t *testing.T) {
	var c claims
	c.WriteString("#include <infiniband/verbs.h>\n#include <rdma/rdma_user_cm.h>\n#include \"shim.h\"\n" +
		"#define SIZE(type, field) sizeof(((type *)0)->field)\n")
	c.header(t)
	c.batches()
	c.commands()
	c.constants()
	const control = "offsetof(struct vl_wc, qp_num) == offsetof(struct ibv_wc, src_qp)"
	c.that(control)

	cc := exec.Command("cc", "-fsyntax-only", "-I.", "-x", "c", "-")
	cc.Stdin = strings.NewReader(c.String())
	cc.Env = append(os.Environ(), "LC_ALL=C")
	output, err := cc.CombinedOutput()
	if found := regexp.MustCompile(`error: .*`).FindAllString(string(output), -1); len(found) != 1 || !strings.Contains(found[0], control) {
		t.Errorf("only the one false claim must fail (this needs cc and libibverbs-dev): %v\n%s", err, output)
	}
}
