#!/usr/bin/env bash
# Builds the wheel that is handed out, into build/dist. It runs on any x86-64 Linux with glibc 2.28,
# and has the binding for each of DIST_PYTHON with each of DIST_TORCH. It needs nvcc, NCCL,
# micromamba, and the libraries that `make gpu-kit` has gathered.
set -euo pipefail
cd "$(dirname "$0")/.."
dist=$PWD/build/dist
conda_env() { [[ -d $dist/$1 ]] || micromamba create -q -y -p "$dist/$1" -c conda-forge "${@:2}" >/dev/null; }

# A new compiler for an old system. As in manylinux's own images, a program takes from the system's
# libstdc++ what that of GCC 8 had, and has the rest linked in.
conda_env toolchain gxx_linux-64=12 sysroot_linux-64=2.28
conda_env runtime --no-deps libstdcxx-ng=8
compiler=$dist/toolchain/bin/x86_64-conda-linux-gnu-g++
own_libraries=$(dirname "$("$compiler" -print-libgcc-file-name)")
rm -f "$own_libraries"/{libstdc++.so,specs} # The specs would put this folder in each program.
echo "INPUT($dist/runtime/lib/libstdc++.so.6 -l:libstdc++.a)" >"$own_libraries/libstdc++.so"

pythons=()
for python in ${DIST_PYTHON:-3.10 3.11 3.12 3.13}; do
  conda_env "python$python" "python=$python"
  for torch in ${DIST_TORCH:-2.14 2.15 2.16}; do
    env=$dist/python$python-torch$torch
    [[ -d $env ]] || "$dist/python$python/bin/python" -m venv "$env"
    "$env/bin/pip" install -q --disable-pip-version-check --no-deps --no-compile "torch==$torch.*"
    pythons+=("$env/bin/python")
  done
done

python3 -m venv "$dist/tools"
"$dist/tools/bin/pip" install -q --disable-pip-version-check auditwheel patchelf
rm -rf "$dist"/{plain,*.whl}
kit=$PWD/build/kit/usr
nccl=$dist/nccl # Apart from /usr/include, whose other headers are of a newer glibc.
mkdir -p "$nccl" && cp "$(find ${NCCL_HOME:+"$NCCL_HOME/include"} /usr/include /usr/local/cuda/include/ -maxdepth 1 -name nccl.h -print -quit)" "$nccl"
options=(
  "SDCWATCH_PYTHONS=$(IFS=';' && echo "${pythons[*]}")" "CMAKE_PREFIX_PATH=$kit" "NCCL_INCLUDE_DIR=$nccl"
  "CMAKE_LIBRARY_ARCHITECTURE=x86_64-linux-gnu" "CMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined")
CXX=$compiler CUDAHOSTCXX=$compiler "$dist/tools/bin/pip" wheel --no-deps -w "$dist/plain" --config-settings "build-dir=$dist/build" \
  "${options[@]/#/--config-settings=cmake.define.}" .

# It refuses a wheel that needs more of the system than the tag allows. Torch brings the rest.
brought=(libc10.so libtorch_cpu.so libtorch_python.so libgomp.so.1 'libcublas*' 'libnccl*')
PATH=$dist/tools/bin:$PATH auditwheel repair --plat manylinux_2_28_x86_64 --only-plat -w "$dist" \
  "${brought[@]/#/--exclude=}" "$dist"/plain/*.whl
