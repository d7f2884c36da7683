#!/usr/bin/env bash
# Runs a share of the tests away from the usual Python:  tests/platforms.sh PLATFORM [pytest's arguments]
#
#   arm      Debian's 64-bit Arm Python under qemu     apt-get install qemu-user-static mmdebstrap
#   windows  conda-forge's Windows Python under Wine   apt-get install wine wine64, and micromamba
#   newest   the latest Python that h5py has wheels for, and the latest dependencies      micromamba
#   oldest   the earliest Python and dependencies that setup.cfg allows                   micromamba
#
# Each is set up once, in ~/.cache/nettk-platforms. Tests that compare with PyTorch or JAX are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:-} home=${XDG_CACHE_HOME:-$HOME/.cache}/nettk-platforms/${1:-}
shift || true

share=(
    tests/releases
    tests/test_nettk/storage
    tests/test_nettk/checkpoint/test_stages.py
    tests/test_nettk/data/test_images.py
    tests/test_nettk/interop/test_dlib_trainer.py
    tests/test_nettk/tools
    tests/test_solvers/compiler/cpu
    tests/test_solvers/compiler/test_kernels.py
    tests/test_solvers/test_solver_references.py
)
mapfile -t needs < <(sed -n '/^install_requires/,/^$/s/^ \+//p' setup.cfg)
needs+=("pillow>=10.1")

python_from_conda() { micromamba create --yes --quiet --prefix "$home" --channel conda-forge "$@"; }
install() { python3 -m pip install --quiet --only-binary :all: --target "$home/packages" pytest scipy "$@"; }

case $platform in
arm)
    set_up() {
        mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm "$home"
        install --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "${needs[@]}"
        # Tests start Pythons of their own, and this one takes the place of `sys.executable`.
        printf '#!/bin/sh\nexec qemu-aarch64-static -L "%s" -0 "$0" "%s/usr/bin/python3.11" "$@"\n' \
            "$home" "$home" >"$home/usr/bin/emulated"
        chmod +x "$home/usr/bin/emulated"
        mkdir -p "$home/usr/local/lib/python3.11" && mv "$home/packages" "$home/usr/local/lib/python3.11/dist-packages"
    }
    python=("$home/usr/bin/emulated")
    ;;
windows)
    # Wine 8 lacks functions that NumPy needs, so Microsoft's own C library, which comes with Python, is used.
    # It also lacks one that Python 3.12 and later call when h5py is imported.
    export WINEPREFIX=$home/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"
    set_up() {
        python_from_conda --platform win-64 python=3.11
        install --python-version 3.11 --platform win_amd64 colorama "${needs[@]}"
        cp -r "$home/packages/." "$home/Lib/site-packages" && rm -r "$home/packages"
        wine winecfg -v win10
    }
    python=(wine "$home/python.exe")
    ;;
newest | oldest)
    set_up() {
        [ "$platform" = newest ] && version=3.14 || { version=3.11 needs=("${needs[@]/>=/==}"); }
        python_from_conda "python=$version" pip
        "$home/bin/python" -m pip install --quiet --only-binary :all: pytest scipy "${needs[@]}"
    }
    python=("$home/bin/python")
    ;;
*)
    sed -n '2,9s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac

if [ ! -e "$home/is-ready" ]; then
    rm -rf "$home" && mkdir -p "$(dirname "$home")"
    set_up
    touch "$home/is-ready"
fi
[ $# -gt 0 ] || set -- "${share[@]}"
unset CI
export PYTHONPATH=$PWD  # for the programs that tests start
"${python[@]}" -m pytest -q -p no:cacheprovider "$@" </dev/null 2>&1 | cat  # Wine's Python needs a pipe
