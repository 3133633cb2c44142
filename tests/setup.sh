#!/bin/bash
# Installs what the tests need on Debian 12, and fetches the guests' kernels into a cache.
# Each step is skipped once it is done.
set -euo pipefail

cache=${TRIPLINE_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tripline-tests}
mkdir -p "$cache"

packages=(
    binutils-arm-linux-gnueabihf bpftrace busybox-static chromium clang cpio debuginfod dwz elfutils fish g++ gcc
    gcc-aarch64-linux-gnu gdb git golang-go libc6-dbg libc6-dev-arm64-cross libcap2-bin linux-perf lld llvm make
    mandoc musl-tools python3 python3-jsonschema python3-venv qemu-system-arm qemu-system-x86 shellcheck strace tmux
    util-linux xz-utils zsh
)

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    local installed
    installed=$(dpkg-query -W -f '${Status}\n' "${packages[@]}" 2>/dev/null | grep -c 'ok installed' || true)
    [ "$installed" = "${#packages[@]}" ] && return
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
}

# Runs an apt tool for one architecture, with package lists of its own.
apt_for() {
    local arch=$1 tool=$2 state=$cache/apt-$1
    shift 2
    mkdir -p "$state/lists/partial" "$state/cache"
    touch "$state/status"
    "$tool" -qq -o "APT::Architecture=$arch" -o "APT::Architectures=$arch" -o "Dir::State::Lists=$state/lists" \
        -o "Dir::State::status=$state/status" -o "Dir::Cache=$state/cache" -o "APT::Sandbox::User=$(id -un)" "$@"
}

# Unpacks the files of a package that match the patterns into a folder of the cache.
unpack() {
    local arch=$1 package=$2 folder=$cache/$3 work
    shift 3
    work=$(mktemp -d "$cache/unpacking.XXXXXX")
    (cd "$work" && apt_for "$arch" apt-get download "$package" && dpkg-deb --fsys-tarfile ./*.deb | tar -x --wildcards "$@")
    rm "$work"/*.deb
    chmod 755 "$work"
    mv "$work" "$folder"
}

fetch_kernels() {
    local arch=$1 series package
    [ -e "$cache/$arch.done" ] && return
    rm -rf "${cache:?}/$arch"-*
    apt_for "$arch" apt-get update
    for series in 6.1 6.12; do
        # The exact names change with each point release.
        package=$(apt_for "$arch" apt-cache pkgnames "linux-image-$series." | grep -E -- "-cloud-$arch\$" | sort -V | tail -n 1)
        unpack "$arch" "$package" "$arch-$series" './boot/vmlinuz-*' '*/tcp_bic.ko*'
        if [ "$arch-$series" = amd64-6.1 ]; then
            unpack "$arch" "$package-dbg" "$arch-$series-dbg" './usr/lib/debug/boot/vmlinux-*' '*/tcp_bic.ko'
        fi
    done
    unpack "$arch" busybox-static "$arch-busybox" '*/busybox'
    touch "$cache/$arch.done"
}

install_packages
fetch_kernels amd64 &
amd64=$!
fetch_kernels arm64
rustup target add aarch64-unknown-linux-gnu
wait "$amd64"
