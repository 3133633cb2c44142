#!/bin/sh
# Sets this machine up, and runs every test. With arguments, it runs only `cargo test` with those.
set -eu
cd "$(dirname "$0")/.."
tests/setup.sh
export TRIPLINE_SLOW_TESTS=1
cargo test --locked "$@"
[ $# -gt 0 ] || tests/commands.sh
