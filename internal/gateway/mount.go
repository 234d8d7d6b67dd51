package gateway

import (
	"context"
	"io"
	"net/http"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/connect/v2/connectinprocess"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/protobuf/proto"
)

// maxRequestBytes limits one message. Files and archives travel as streams of many.
const maxRequestBytes = 64 << 20

// Mount adds the API's routes to mux. No service may be added afterwards.
func (g *Gateway) Mount(mux *http.ServeMux) {
	g.forwardTheRest()
	g.server.SetUnknownHandler(func(context.Context, connect.Spec, connect.ServerStream) error {
		panic("guard answers unknown calls")
	})
	// A misspelt field must be an error: dropping "protect" would give a weaker sandbox than asked.
	strict := connectproto.NewJSONCodec()
	strict.UnmarshalOptions.DiscardUnknown = false
	connecthttp.Mount(mux, g.server,
		connecthttp.WithCodecs(connectproto.NewBinaryCodec(), strict),
		connecthttp.WithReadMaxBytes(maxRequestBytes),
		// Clients ask for gzip by default, and it would cost more time than a local network saves.
		connecthttp.WithCompressMinBytes(maxRequestBytes))
	mux.HandleFunc(portsPattern, g.servePort)
	mux.HandleFunc("GET "+AuthorityPath, g.serveAuthority)
	mux.HandleFunc("GET /readyz", g.serveReadiness)
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
}

// inProcess returns a client whose streams may reuse their buffers, as they may over a network.
// Connect's own transport copies a message only after Send has returned.
func inProcess(server *connect.Server) *connect.Client {
	front := connect.NewServer()
	front.SetUnknownHandler(func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
		info, _ := connect.CallInfoForServerContext(ctx)
		return server.Call(ctx, spec.Procedure, info, cloningServerStream{stream})
	})
	unary, streaming := connectinprocess.New(server), connectinprocess.New(front)
	return connect.NewClient(unary, func(connect.ClientFunc) connect.ClientFunc {
		return func(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
			if spec.StreamType == connect.StreamTypeUnary {
				return unary.NewClientStream(ctx, spec)
			}
			stream, err := streaming.NewClientStream(ctx, spec)
			return cloningClientStream{stream}, err
		}
	})
}

type (
	cloningServerStream struct{ connect.ServerStream }
	cloningClientStream struct{ connect.ClientStream }
)

func (s cloningServerStream) Send(msg any) error {
	return s.ServerStream.Send(proto.Clone(msg.(proto.Message)))
}

func (s cloningClientStream) Send(msg any) error {
	return s.ClientStream.Send(proto.Clone(msg.(proto.Message)))
}
