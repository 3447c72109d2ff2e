#!/usr/bin/env bash
# Usage: lint.sh JOBS to check, or lint.sh --format to rewrite.
set -euo pipefail
cd "$(dirname "$0")/.."
sources() { find bench bindings examples include kernels tests tools -type f -regextype egrep -regex ".*\.($1)" | sort; }

if [[ $1 == --format ]]; then
  sources 'hpp|cpp|inl|cuh|cu' | xargs clang-format -i
  exec ruff format
fi

sources 'hpp|cpp|inl|cuh|cu' | xargs clang-format --dry-run -Werror
ruff format --check
ruff check
mypy

flags=(-std=c++20 -I. -Iinclude -Ikernels -Itools -isystem build/httplib/include -isystem /usr/include/postgresql
  '-DEXAMPLE_TEXT=""')
[[ -e /usr/include/catch2/catch.hpp ]] && flags+=(-DSDCWATCH_CATCH2_V2)
[[ $(uname -m) == x86_64 ]] && flags+=(-mavx2 -mfma -mf16c -Wno-psabi)
if nvcc=$(command -v nvcc); then
  cuda=$(dirname "$(dirname "$(readlink -f "$nvcc")")")
  flags+=(-isystem "$cuda/include" -isystem "$cuda/include/cccl" "--cuda-path=$cuda" --cuda-host-only
    -Wno-unknown-cuda-version -Wno-unused-command-line-argument)
  files=$(sources 'cpp|cu')
else
  echo "clang-tidy: skipping the sources that need CUDA, since there is no nvcc"
  files=$(sources cpp | grep -v -e bench/hook.cpp -e tests/cuda/)
fi

files=$(grep -v -e /reproduce.cu -e /samples.cu <<<"$files") # They include generated files.

nvml=build/nvml/targets/$(uname -m)-linux/include
[[ -e $nvml/nvml.h ]] && flags+=(-isystem "$nvml") ||
  { flags+=(-DSDCWATCH_NO_NVML); files=$(grep -v /nvml_stand_in <<<"$files"); }

# Sources that share their headers are checked as one unit, as they are built.
mkdir -p build/lint/tests
cp tests/.clang-tidy build/lint/tests
join_into() {
  local unit=build/lint/$1 members
  members=$(grep -E "$2" <<<"$files") || return 0
  sed "s|.*|#include <&>  // NOLINT(bugprone-suspicious-include)|" <<<"$members" >"$unit"
  files=$unit$'\n'$(grep -vE "$2" <<<"$files")
}
join_into health.cpp '^tools/site/health/.*cpp'
join_into fleet.cpp '^tools/(site/.*cpp|report/fleet)'
join_into cli.cpp '^tools/.*cpp'
join_into tests/fleet.cpp '^tests/fleet/[a-z_]+_test'
join_into tests/health.cpp '^tests/health/[a-z_]+_test'
join_into tests/threads.cpp '^tests/host/(threads|control)_test'
join_into tests/host.cpp '^tests/host/[a-z_]+_test'
join_into tests/cuda.cu '^tests/cuda/[a-z_]+_test'

# The extension takes torch's headers, with torch's fmt. It is the longest, so it starts first.
torch_flags=$(python bindings/python/_sdcwatch_binding.py flags)
extension=bindings/torch/module.cpp
# Following every call through torch's headers takes this one check 7 minutes.
[[ ${SLOW_TESTS:-} == 1 ]] || fewer_checks=--checks=-bugprone-exception-escape
{
  echo "$extension ${fewer_checks:-} -- $torch_flags ${flags[*]@Q}"
  grep -v $extension <<<"$files" | while read -r file; do echo "$file -- ${flags[*]@Q}"; done
} | xargs -P "$1" -L 1 clang-tidy --quiet
