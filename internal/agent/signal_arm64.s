#include "textflag.h"

DATA one<>(SB)/8, $1
GLOBL one<>(SB), RODATA, $8

// write(childEventFD, &one, 8). The kernel restores every register afterwards.
TEXT handler<>(SB), NOSPLIT|NOFRAME, $0
	MOVD ·childEventFD(SB), R0
	MOVD $one<>(SB), R1
	MOVD $8, R2
	MOVD $64, R8
	SVC
	RET

// func childHandler() uintptr
TEXT ·childHandler(SB), NOSPLIT, $0-8
	MOVD $handler<>(SB), R0
	MOVD R0, ret+0(FP)
	RET
