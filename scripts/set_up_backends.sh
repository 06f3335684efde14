#!/usr/bin/env bash
# Sets up real backends in .backends/, on an x86-64 Debian 12 with Node.js. Only Chromium is
# installed outside that folder, and only if there is none.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$scripts/../.backends" && cd "$scripts/../.backends"

# Unpacks Debian's packages of one architecture into a folder, with package lists of its own.
unpack() {
    local state="$PWD/apt/$1" into="$PWD/$2"
    local apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1"
        -o "Dir::State=$state" -o "Dir::Cache=$state" -o Dir::State::status=/dev/null
        -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$state/lists/partial"
    "${apt[@]}" update
    (cd "$state" && "${apt[@]}" download "${@:3}")
    for package in "$state"/*.deb; do dpkg --extract "$package" "$into"; done
}

unpack amd64 qemu qemu-user-static
unpack arm64 arm64 python3.11-minimal libpython3.11-{minimal,stdlib} \
    libc6 libexpat1 libffi8 libgcc-s1 libstdc++6 zlib1g
rm -r apt
"${1:-python3}" -m pip install --quiet --no-deps --only-binary=:all: --target arm64/packages \
    --python-version 3.11 --platform=manylinux_2_{27,28}_aarch64 onnxruntime numpy

# onnxruntime chooses its kernels by this file, so it describes a Neoverse N1, as in Graviton 2.
mkdir -p arm64/proc
for ((core = 0; core < $(nproc --all); core++)); do
    cat <<END
processor	: $core
Features	: fp asimd atomics fphp asimdhp asimdrdm asimddp
CPU implementer	: 0x41
CPU architecture: 8
CPU variant	: 0x3
CPU part	: 0xd0c
CPU revision	: 1

END
done >arm64/proc/cpuinfo

npm install --silent --no-package-lock --prefix web onnxruntime-web webgpu
if ! command -v chromium >/dev/null; then
    apt-get -qq update
    apt-get -qq install --yes --no-install-recommends chromium >/dev/null
fi
touch ready
