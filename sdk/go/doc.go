// Package dsec is the Go client of dsec, a sandbox platform for training and evaluating agents.
//
//	client, err := dsec.New(dsec.Config{})
//	box, err := client.Create(ctx, dsec.Spec{Image: "base"})
//	defer box.Destroy(ctx)
//	result, err := box.Exec(ctx, dsec.Script("pytest -q"))
//
// A command that fails is a [Result]. Anything else is an [Error], or the context's error.
//
// Every change carries a key, so it is safe to send again, and the client does so through an outage:
// a caller sees only a slow call. Cancelling a context abandons the call, not the command.
//
// All types that hold a client are safe for concurrent use.
package dsec
