#!/usr/bin/env bash
# Usage: install-missing.sh SET...   Sets: build, test, fleet, browser, sanitize, python, torch,
# frameworks, bench, cuda-tools, nvml, object-store, helm.
# System packages come from apt. The rest goes under build/.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=()
program() { command -v "$1" >/dev/null || packages+=("$2"); }
header() { [[ -e /usr/include/$1 || -e /usr/local/include/$1 ]] || packages+=("$2"); }
wants() { [[ " ${sets[*]} " == *" $1 "* ]]; }
sets=("$@")

if wants build; then
  program c++ g++
  program cmake cmake
  header fmt/format.h libfmt-dev
  header CLI/CLI.hpp libcli11-dev
  header nlohmann/json.hpp nlohmann-json3-dev
  header toml++/toml.h libtomlplusplus-dev
  header sqlite3.h libsqlite3-dev
  header postgresql/libpq-fe.h libpq-dev
  compgen -G '/usr/include/*/curl/curl.h' >/dev/null || header curl/curl.h libcurl4-openssl-dev
  [[ -e /usr/share/javascript/dygraphs/dygraph.min.js ]] || packages+=(libjs-dygraphs)
fi
if wants test; then
  header catch2 catch2
  header simde libsimde-dev
fi
if wants fleet; then
  compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || program initdb postgresql
  program promtool prometheus
  program openssl openssl
fi
if wants browser; then
  program chromium chromium
  program zsh zsh
  program fish fish
fi
if wants sanitize; then
  program clang++ clang
  compgen -G "$(clang++ -print-runtime-dir 2>/dev/null)/libclang_rt.fuzzer*" >/dev/null ||
    packages+=(libclang-rt-dev)
fi
if wants python || wants torch; then
  python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
fi
if wants torch; then
  [[ -e $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    packages+=(python3-dev)
fi

if ((${#packages[@]})); then
  as_root=()
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing with apt: ${packages[*]}"
  if ! { command -v apt-get >/dev/null && "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y \
      --no-install-recommends "${packages[@]}" >/dev/null; }; then
    echo "Could not install them. CMake will download the libraries; install the rest by hand." >&2
  fi
fi

# A torch that the system has, as in an NGC image, is used and never replaced. uv would not see it,
# but is otherwise much the faster, and pip remains for indexes that only it is set up for.
install_python() {
  if [[ ! -d build/venv ]]; then
    python3 -m venv $(python3 -c 'import torch' 2>/dev/null && echo --system-site-packages) build/venv
  fi
  local pip=(build/venv/bin/pip install -q --disable-pip-version-check)
  if grep -q 'system-site-packages = true' build/venv/pyvenv.cfg; then
    "${pip[@]}" -r <(grep -v '^torch==' "$1")
  else
    { "${pip[@]}" uv && build/venv/bin/uv pip install -q --python build/venv -r "$1"; } ||
      "${pip[@]}" -r "$1"
  fi
}
for set in python browser torch frameworks bench; do
  list=scripts/requirements/$set.txt
  if wants $set && ! cmp -s $list build/venv/$set.txt; then
    echo "Installing into build/venv: $(xargs <$list)"
    install_python $list
    cp $list build/venv/
  fi
done

# Some CUDA toolkits lack the disassembler that bench/hot_loop.py needs.
if wants cuda-tools && command -v nvcc >/dev/null && ! command -v cuobjdump >/dev/null; then
  echo "Installing into build/cuda-tools: cuobjdump and nvdisasm"
  micromamba create -q -y -p "$PWD/build/cuda-tools" -c conda-forge \
    cuda-cuobjdump=13.0 cuda-nvdisasm=13.0 >/dev/null ||
    echo "Could not install them with micromamba, so instructions will not be counted." >&2
fi

# Usage: conda_header FOLDER PACKAGE. Installs a package into build/FOLDER, if there is a micromamba.
conda_header() {
  [[ ! -d build/$1 ]] && command -v micromamba >/dev/null || return 0
  echo "Installing into build/$1: $2"
  micromamba create -q -y -p "$PWD/build/$1" -c conda-forge --no-deps "$2" >/dev/null ||
    echo "Could not install it with micromamba, so CMake will download it." >&2
}
# Debian's cpp-httplib is a shared library, which a training image would lack.
if wants build; then conda_header httplib cpp-httplib=0.43.2; fi
# Usage: conda_program SET PROGRAM PACKAGE. Tests that need a program which is missing are skipped.
conda_program() {
  wants "$1" && [[ ! -d build/$1 ]] && ! command -v "$2" >/dev/null && command -v micromamba >/dev/null || return 0
  echo "Installing into build/$1: $3"
  micromamba create -q -y -p "$PWD/build/$1" -c conda-forge "$3" >/dev/null || echo "Could not install it." >&2
}
conda_program object-store weed seaweedfs=4.18
conda_program helm helm kubernetes-helm
if wants build || wants nvml; then conda_header nvml cuda-nvml-dev=13.2; fi
