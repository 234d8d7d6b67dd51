package dsec

import (
	"cmp"
	"crypto/tls"
	"net/url"
	"os"
	"strings"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/dsec-sandbox/dsec/internal/fault"
)

const (
	// DefaultEnvFile is where the default server writes its address and token.
	DefaultEnvFile = "/var/lib/dsec/client.env"
	// DefaultRetry is how long a call waits for an outage to end.
	DefaultRetry = 60 * time.Second
)

// Config says how to reach a server. The zero value reads DSEC_URL and DSEC_TOKEN, or else
// [DefaultEnvFile].
type Config struct {
	// URL is a gateway's address, or several separated by commas. A call that fails on one moves
	// to the next.
	URL   string
	Token string
	// Retry is how long a call keeps trying, from the start of an outage. Zero is [DefaultRetry];
	// a negative value tries each address once.
	Retry time.Duration
	// TLS is for https addresses. Nil trusts the system's authorities, and SSL_CERT_FILE.
	TLS *tls.Config
	// Transport, if set, carries the calls in place of URL, Token and TLS.
	Transport connect.Transport
}

// ReadConfig reads the client.env file that a server writes in its data folder.
func ReadConfig(path string) (Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Config{}, err
	}
	values := map[string]string{}
	for line := range strings.Lines(strings.TrimPrefix(string(text), "\ufeff")) {
		name, value, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "export "), "=")
		values[strings.TrimSpace(name)] = strings.Trim(value, `"' `)
	}
	if values["DSEC_URL"] == "" {
		return Config{}, errorf(fault.InvalidArgument, "%s has no DSEC_URL line", path)
	}
	return Config{URL: values["DSEC_URL"], Token: values["DSEC_TOKEN"]}, nil
}

// complete fills in the address and token from the environment and from envFile.
func (c Config) complete(envFile string) (Config, error) {
	c.URL = cmp.Or(c.URL, os.Getenv("DSEC_URL"))
	c.Token = strings.TrimSpace(cmp.Or(c.Token, os.Getenv("DSEC_TOKEN")))
	if c.URL != "" && c.Token != "" {
		return c, nil
	}
	local, err := ReadConfig(envFile)
	if c.URL == "" && err != nil {
		return c, errorf(fault.InvalidArgument, "no server to talk to: set DSEC_URL and DSEC_TOKEN, or run `dsec serve` (%w)", err)
	}
	c.URL = cmp.Or(c.URL, local.URL)
	// The local server's token goes to no other server.
	if c.Token == "" && c.URL == local.URL {
		c.Token = local.Token
	}
	return c, nil
}

func splitURLs(list string) ([]string, error) {
	var urls []string
	for _, address := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		if !strings.Contains(address, "://") {
			address = "http://" + address
		}
		parsed, err := url.Parse(address)
		if err != nil || parsed.Host == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
			return nil, errorf(fault.InvalidArgument, "server address %q is not an http or https URL", address)
		}
		urls = append(urls, strings.TrimRight(address, "/"))
	}
	if len(urls) == 0 {
		return nil, errorf(fault.InvalidArgument, "server address %q is not an http or https URL", list)
	}
	return urls, nil
}
