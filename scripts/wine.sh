#!/usr/bin/env bash
# Run Windows's Python under Wine, with the Strop of this checkout.
#
#   scripts/wine.sh --set-up             install that Python and its packages, unless they are current
#   scripts/wine.sh -m strop doctor      run Python with these arguments
#   scripts/wine.sh --stop               end every process that is left
#
# STROP_WINE names the folder that holds it all, about 1.3 GB. The default is build/wine.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$(realpath -m "${STROP_WINE:-$root/build/wine}")
python=$home/python
packages=$python/Lib/site-packages

# NumPy calls functions that Wine's C runtime lacks, so Python's own copy goes first. Wine must not offer to download
# .NET or a browser, add to the desktop's menus, poll for game controllers, or wait in its debugger.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winebus.sys,winedbg.exe="
export WINEPREFIX=$home/prefix WINEDEBUG=${WINEDEBUG:--all} ORT_DISABLE_TELEMETRY=1
export LC_ALL=C.UTF-8 # Wine reads the names of files in this encoding
unset PYTHONHOME PYTHONDONTWRITEBYTECODE
# Windows refuses to commit more memory than it has. Wine would grant any amount, until Linux runs out.
[ "$(ulimit -d)" != unlimited ] || ulimit -d "$(awk '/^MemTotal/ { print $2 }' /proc/meminfo)"

require() {
    command -v "$1" >/dev/null || { echo "$1 is missing. $2" >&2; exit 2; }
}

make_prefix() {
    [ -e "$WINEPREFIX/ready" ] && return
    wine winecfg -v win10 </dev/null >"$home/prefix.log" 2>&1 || { cat "$home/prefix.log" >&2; return 1; }
    touch "$WINEPREFIX/ready"
}

install_python() {
    [ -e "$python/ready" ] && return
    micromamba create --quiet --yes --prefix "$python" --override-channels --channel conda-forge --platform win-64 \
        --no-pyc python=3.12 >&2
    rm -f "$python/DLLs/_wmi.pyd" # Wine 8 aborts in it, and `platform` works without it
    touch "$python/ready"
}

# pip reads markers such as `sys_platform == "win32"` for this machine, so what only Windows needs is named here.
install_packages() {
    local wanted
    wanted=$("$root/.venv/bin/python" - "$root/pyproject.toml" <<'PYTHON'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], sep="\n")
PYTHON
    )
    printf '%s\n' "$wanted" colorama pywin32 onnxruntime pytest pytest-xdist >"$home/requirements.txt"
    cat "$home/requirements.txt" "$root/constraints.txt" | cmp -s - "$home/packages/ready" && return
    rm -rf "$home/packages"
    "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
        --no-warn-conflicts --no-compile --platform win_amd64 --python-version 3.12 --only-binary :all: \
        --target "$home/packages" --constraint "$root/constraints.txt" --requirement "$home/requirements.txt" >&2
    cat "$home/requirements.txt" "$root/constraints.txt" >"$home/packages/ready"
}

# Wine 8 lacks the library from which Rust's code, such as pydantic's, takes random numbers. This one only forwards.
add_random_numbers() (
    cd "$WINEPREFIX/drive_c/windows/system32"
    [ -e bcryptprimitives.dll ] && return
    zig=("$root/.venv/bin/python" -m ziglang)
    : >"$home/empty.c"
    "${zig[@]}" cc -target x86_64-windows-gnu -c "$home/empty.c" -o "$home/empty.obj"
    "${zig[@]}" lld-link -dll -noentry -noimplib -export:ProcessPrng=advapi32.SystemFunction036 "$home/empty.obj" \
        -out:bcryptprimitives.dll
)

# Drive Z: is this machine's root folder.
windows_path() {
    printf 'Z:%s' "${1//\//\\}"
}

set_up() {
    [ -e "$python/ready" ] || require micromamba "It fetches Windows's Python from conda-forge. See docs/reference/windows.md."
    mkdir -p "$home"
    make_prefix &
    local prefix=$!
    install_python &
    local interpreter=$!
    install_packages
    wait "$prefix"
    wait "$interpreter"
    add_random_numbers
    # Like an editable install's, this lets Python find out that Strop is installed.
    mkdir -p "$packages/strop-0.dist-info"
    printf 'Name: strop\nVersion: %s\n' "$("$root/.venv/bin/python" -c 'import strop; print(strop.__version__)')" \
        >"$packages/strop-0.dist-info/METADATA"
    echo 'import site, sys; site.addsitedir(sys.base_prefix + "/../packages")' >"$packages/packages.pth"
    # Wine 8 lacks this function, and `shutil` works without it.
    echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' >"$packages/wine.pth"
}

# Without the preloader, the heap of a new process sometimes lands on an address that Windows reserves. That process
# then fails to start, with "Internal error".
require wine "On Debian and Ubuntu, install the packages wine, wine64 and wine64-preloader."
case "${1:-}" in
--set-up) set_up ;;
--stop) wineserver --kill || true ;;
*)
    [ -e "$packages/packages.pth" ] || { echo "Run this first: make wine" >&2; exit 2; }
    # Wine's Python cannot use a standard stream that is a file or a socket of this machine, so each is a pipe.
    : | PYTHONPATH=$(windows_path "$root/src") wine "$python/python.exe" "$@" 2>&1 | cat
    ;;
esac
