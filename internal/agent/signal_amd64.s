#include "textflag.h"

DATA one<>(SB)/8, $1
GLOBL one<>(SB), RODATA, $8

// write(childEventFD, &one, 8). The kernel restores every register afterwards.
TEXT handler<>(SB), NOSPLIT|NOFRAME, $0
	MOVQ ·childEventFD(SB), DI
	LEAQ one<>(SB), SI
	MOVQ $8, DX
	MOVQ $1, AX
	SYSCALL
	RET

// func childHandler() uintptr
TEXT ·childHandler(SB), NOSPLIT, $0-8
	LEAQ handler<>(SB), AX
	MOVQ AX, ret+0(FP)
	RET
