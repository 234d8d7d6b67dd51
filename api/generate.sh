#!/usr/bin/env bash
# Regenerate the Go code of every .proto file. Needs protoc (Debian: protobuf-compiler and
# libprotobuf-dev); the plugins are the versions in go.mod.
set -euo pipefail
cd "$(dirname "$0")/.."

module=$(go list -m)
mapfile -t protos < <(find api internal -name '*.proto' | sed 's#^api/##' | sort)
protoc -I api -I . \
  --plugin=protoc-gen-go="$(go tool -n protoc-gen-go)" --go_out=. --go_opt=module="$module" \
  --plugin=protoc-gen-connect-go="$(go tool -n protoc-gen-connect-go)" \
  --connect-go_out=. --connect-go_opt=module="$module" \
  "${protos[@]}"
