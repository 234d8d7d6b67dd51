package vm

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	dsec "github.com/dsec-sandbox/dsec/sdk/go"
	"github.com/dsec-sandbox/dsec/test/harness"
)

// webService is the flag for a service on the tests' loopback. It answers with the request's body, or "hello".
var webService = sync.OnceValue(func() string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if len(body) == 0 {
			body = []byte("hello")
		}
		_, _ = w.Write(body)
	}))
	return "--service=web=web.test:80@" + server.Listener.Addr().String()
})

const fetch = `exec 3<>/dev/tcp/web.test/80 && printf 'GET / HTTP/1.0\r\nHost: web.test\r\n\r\n' >&3 && tail -n 1 <&3`

func TestNetworkPolicy(t *testing.T) {
	s, ctx := harness.Shared(t), t.Context()
	box := s.Create(t, micro)
	const cutOff = "(" + fetch + ") 2>/dev/null || echo cut off"
	prints(t, box, cutOff, "cut off")

	must(t, box.SetNetwork(ctx, []string{"web"}))
	prints(t, box, "head -c 1M /dev/urandom >/sent; curl -sS --data-binary @/sent web.test | cmp - /sent; getent hosts other.test; "+fetch, "hello")
	events, err := box.Events(ctx)
	if must(t, err); !slices.ContainsFunc(events, func(e *dsec.Event) bool { return strings.Contains(e.GetSubject(), "other.test") }) {
		t.Errorf("no event tells of the refused name: %v", events)
	}
	must(t, box.Pause(ctx))
	prints(t, box, fetch, "hello")
	prints(t, fork(t, box, 1)[0], fetch, "hello")

	must(t, box.SetNetwork(ctx, nil))
	prints(t, box, cutOff, "cut off")

	_, err = box.Dial(ctx, 8000)
	refused(t, err, dsec.ErrNotFound, "nothing listens")
	harness.Run(t, box, `perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 8000, Listen => 1) or die; fork and exit;
		close STDOUT; close STDERR; $c = $s->accept; print $c uc join "", <$c>'`)
	conn, err := box.Dial(ctx, 8000)
	must(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "until the half-close")
	must(t, err)
	must(t, conn.(interface{ CloseWrite() error }).CloseWrite())
	if answer, err := io.ReadAll(conn); string(answer) != "UNTIL THE HALF-CLOSE" {
		t.Errorf("the port answered %q, %v", answer, err)
	}
}
