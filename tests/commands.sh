#!/bin/sh
# Installs the committed tree from git and from its package archive, and runs each binary on an
# example outside the checkout. It reuses the tests' build of the dependencies.
set -eu
cd "$(dirname "$0")/.."
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cargo package --quiet --locked --no-verify --allow-dirty
mkdir "$work/source"
tar -xf target/package/tripline-*.crate -C "$work/source" --strip-components 1
cd "$work"
cc -g -O2 -fno-toplevel-reorder -o overflow source/examples/overflow.c

check() {
    cargo install --quiet --force --locked --debug --target-dir "$checkout/target" --root "$work" "$@"
    bin/tripline watch limit -- ./overflow 2>&1 | grep 'limit: 100 -> 1008'
}
check --path source
check --git "file://$checkout" --rev "$(git -C "$checkout" rev-parse HEAD)" tripline
