#!/bin/sh
# Builds tripline and overflow.c, and finds out who writes `limit`.
set -eu
cd "$(dirname "$0")/.."
mkdir -p target
cc -g -O2 -fno-toplevel-reorder -o target/overflow examples/overflow.c
cargo run --release --locked -- watch limit -- target/overflow
