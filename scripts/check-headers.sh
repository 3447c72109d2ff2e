#!/usr/bin/env bash
# Usage: check-headers.sh JOBS
# Compiles each public header alone, without a warning, under each compiler that is installed. Then
# links each object twice into one library, which finds a missing `inline`.
set -euo pipefail
cd "$(dirname "$0")/.."
headers() { sed -n 's/^#include <\(.*\)>$/\1/p' tests/surface/cpp.txt; }

flags=(-std=c++20 -Iinclude -Ikernels)
warnings=(-Wall -Wextra -Wshadow -Werror -fPIC)
host_headers=$(headers | grep -Ev '/(cuda|nccl|cublas)/')
if nvcc=$(command -v nvcc); then
  flags+=(-isystem "$(dirname "$(dirname "$(readlink -f "$nvcc")")")/include")
  host_headers=$(headers | grep -v '\.cuh$')
fi

check() {
  local compiler=$1 list=$2 folder=build/headers/$1
  shift 2
  if ! command -v "$compiler" >/dev/null; then
    echo "$compiler: skipped, since it is not installed"
    return
  fi
  rm -rf "$folder" && mkdir -p "$folder"
  for header in $list; do echo "#include <$header>" >"$folder/${header//\//_}.cpp"; done
  printf '%s\n' "$folder"/*.cpp | xargs -P "$jobs" -I{} "$compiler" "${flags[@]}" "$@" -c {} -o {}.o
  for object in "$folder"/*.o; do cp "$object" "$object.again.o"; done
  c++ -shared "$folder"/*.o -o "$folder/all.so"
  echo "$compiler: $(wc -w <<<"$list") headers compile alone, and link twice"
}

jobs=$1
check g++ "$host_headers" "${warnings[@]}"
check clang++ "$host_headers" "${warnings[@]}"
check nvcc "$(headers)" -x cu -arch=compute_80 -Werror all-warnings -Xcompiler=-Wall,-Wextra,-Werror,-fPIC
