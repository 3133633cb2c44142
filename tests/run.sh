#!/bin/sh
# Sets this machine up, and runs every test. With arguments, it runs only `cargo test` with those.
set -eu
cd "$(dirname "$0")/.."
tests/setup.sh
export TRIPLINE_SLOW_TESTS=1
[ $# -eq 0 ] || exec cargo test --locked "$@"

# The documented commands mostly build on one core, and the tests often wait, so they overlap.
cargo test --locked --no-run
tests/commands.sh &
commands=$!
status=0
cargo test --locked || status=$?
wait "$commands"
exit "$status"
