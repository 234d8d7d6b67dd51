//go:build !linux

package dsec

import "syscall"

func limitUnanswered(_, _ string, _ syscall.RawConn) error { return nil }
