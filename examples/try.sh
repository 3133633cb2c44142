#!/bin/sh
# Builds tripline and overflow.c, and finds out who writes `limit`.
set -eu
cd "$(dirname "$0")/.."
cargo build --release --locked
cc -g -O2 -fno-toplevel-reorder -o target/overflow examples/overflow.c
target/release/tripline watch limit -- target/overflow
