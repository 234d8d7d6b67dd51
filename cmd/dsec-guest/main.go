// Command dsec-guest runs inside virtual machines: as a microVM's init, and as a service in a full VM.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/dsec-sandbox/dsec/internal/backend/vm/guest"
)

func main() {
	err := errors.New("this program runs only inside dsec's virtual machines, and must be installed beside dsec")
	switch {
	case len(os.Args) != 2:
	case os.Args[1] == "init" && os.Getpid() == 1:
		guest.Init()
	case os.Args[1] == "serve":
		err = guest.Serve()
	}
	fmt.Fprintln(os.Stderr, "dsec-guest:", err)
	os.Exit(1)
}
