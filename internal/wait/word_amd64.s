#include "textflag.h"

// func pollWord(word *atomic.Uint64, seen uint64, polls int) bool
TEXT ·pollWord(SB), NOSPLIT, $0-25
	MOVQ word+0(FP), AX
	MOVQ seen+8(FP), BX
	MOVQ polls+16(FP), CX

again:
	PREFETCHT0 64(AX)
	CMPQ       (AX), BX
	JNE        changed
	PAUSE
	DECQ       CX
	JG         again
	MOVB       $0, ret+24(FP)
	RET

changed:
	PREFETCHT0 64(AX)
	MOVB       $1, ret+24(FP)
	RET
