#!/bin/bash
# Runs a cargo command for arm64, with the target and linker that tests/setup.sh provides.
set -euo pipefail
cd "$(dirname "$0")/.."

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# These binaries run under emulation, where the standard library's extra checks are slow.
export CARGO_PROFILE_DEV_DEBUG_ASSERTIONS=false CARGO_PROFILE_DEV_OVERFLOW_CHECKS=true
exec cargo "$1" --target aarch64-unknown-linux-gnu --target-dir target/arm64 "${@:2}"
