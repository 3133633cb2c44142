#!/bin/sh
# Sets this machine up, and runs every test. Arguments go to `cargo test`.
set -eu
cd "$(dirname "$0")/.."
tests/setup.sh
exec cargo test --locked "$@"
