#!/usr/bin/env bash
# Gathers in build/kit what `make gpu-check` needs beside CUDA, CMake, a compiler and torch. Run it
# on Debian or Ubuntu, with a network, and take the folder along with the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
rm -rf build/kit && mkdir -p build/kit

fmt_library=$(dpkg-query -W -f '${Depends}' libfmt-dev | grep -oE 'libfmt[0-9]+')
dpkg -L libfmt-dev "$fmt_library" libcli11-dev nlohmann-json3-dev libtomlplusplus-dev libsqlite3-dev \
  libjs-dygraphs catch2 | grep -E '^/usr/(include|lib|share/(cmake|javascript))/' |
  while read -r path; do [[ -d $path ]] || cp --parents --dereference "$path" build/kit; done
# Only the headers of these two: the program loads the libraries if it needs them.
cp -r --parents --dereference /usr/include/postgresql/{libpq-fe,*_ext}.h /usr/include/*/curl build/kit
cp build/httplib/include/httplib.h build/kit/usr/include 2>/dev/null ||
  curl -fsSL -o build/kit/usr/include/httplib.h https://raw.githubusercontent.com/yhirose/cpp-httplib/v0.43.2/httplib.h
# For a CUDA toolkit that lacks it, or has one from before 12.8.
cp build/nvml/targets/*/include/nvml.h build/kit/usr/include 2>/dev/null || true
rm -f build/kit/usr/lib/*/lib{sqlite3,tomlplusplus}.so

mapfile -t tools < <(grep -hE '^(scikit-build-core|pytest)' scripts/requirements/*.txt)
python3 -m pip install -q --disable-pip-version-check --no-compile --target build/kit/python "${tools[@]}"
du -sh build/kit
