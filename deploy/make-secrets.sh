#!/bin/sh
# Generate random secrets for docker-compose.yml in the directory $1 (default: deploy/secrets).
set -eu
output_directory=${1:-$(dirname "$0")/secrets}
if [ -e "$output_directory" ]; then
    echo "$output_directory already exists. Its secrets were not overwritten, because the database uses the existing password." >&2
    exit 1
fi

# Mode 700 blocks other host users. The files are mounted individually, and must be readable by container users.
mkdir -m 700 "$output_directory"
cd "$output_directory"
umask 022
for name in postgres-password grafana-password caller-token metrics-token; do
    od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$name"
done

cat >store-url <<END
postgresql://rulewood:$(cat postgres-password)@postgres:5432/rulewood
END
cat >tokens.toml <<END
[caller]
token = "$(cat caller-token)"
models = ["*"]
calls = ["predict", "schema"]

[prometheus]
token = "$(cat metrics-token)"
models = ["*"]
calls = ["metrics"]
END
