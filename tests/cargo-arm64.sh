#!/bin/bash
# Runs a cargo command for arm64, with the target and linker that tests/setup.sh provides.
set -euo pipefail
cd "$(dirname "$0")/.."

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
exec cargo "$1" --target aarch64-unknown-linux-gnu --target-dir target/arm64 "${@:2}"
