#!/bin/bash
# Runs a cargo command for arm64, with the toolchain that tests/setup.sh provides.
set -euo pipefail
cd "$(dirname "$0")/.."

toolchain=${TRIPLINE_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tripline-tests}/rust/bin
if [ -x "$toolchain/cargo" ]; then
    export PATH=$toolchain:$PATH RUSTC=$toolchain/rustc
fi
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc
exec cargo "$1" --target aarch64-unknown-linux-gnu --target-dir target/arm64 "${@:2}"
