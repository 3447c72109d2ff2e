"""Finds the extension `sdcwatch._C` for the installed torch, and compiles it if there is none.

Torch's binary interface changes with every release, so the extension fits only one. The wheel has
it for some, and has its sources for the others. The kernels are compiled already, so that takes a
C++ compiler and no nvcc. This module imports neither torch nor sdcwatch, and is a script too, with
which the wheel's own extensions are made.
"""

import argparse
import contextlib
import fcntl
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

_PACKAGE = Path(__file__).with_name("sdcwatch")
_OLDEST_TORCH = (2, 11)
_WORK_HEADER = "torch/csrc/distributed/c10d/Work.hpp"
_CANNOT_LOAD = 78  # `sdcwatch run` takes this status for a reason not to start the job.


class Torch:
    """The installed torch, as its files describe it. Raises `ImportError` if it will not do."""

    def __init__(self) -> None:
        if (spec := find_spec("torch")) is None or spec.origin is None:
            raise ImportError("sdcwatch's Python package needs torch; the program does not")
        self.folder = Path(spec.origin).parent
        facts = runpy.run_path(str(self.folder / "version.py"))
        self.version = str(facts["__version__"])
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < _OLDEST_TORCH:
            raise ImportError(f"sdcwatch needs torch 2.11 or later, but this is {self.version}")
        # The CPU and CUDA wheels of one release have one binary interface. conda's has another.
        release = re.sub(r"\+(cpu|cu\d+)$", "", self.version)
        origin = (
            str(facts.get("git_version"))[:8] if (self.folder / "include/fmt").exists() else "conda"
        )
        self.key = f"{sysconfig.get_config_var('SOABI')}-torch{release}-{origin}"

    def headers(self) -> Path:
        # conda keeps them in the environment's own folder.
        places = [
            self.folder / "include",
            Path(sys.prefix, "include"),
            Path(sys.base_prefix, "include"),
        ]
        if (
            found := next((each for each in places if (each / _WORK_HEADER).exists()), None)
        ) is None:
            raise ImportError(f"{_WORK_HEADER} is in none of {', '.join(map(str, places))}")
        return found

    def compile_flags(self) -> list[str]:
        headers = self.headers()
        work = (headers / _WORK_HEADER).read_text()
        folders = [headers, headers / "torch/csrc/api/include", sysconfig.get_path("include")]
        if not (headers / "fmt").exists():
            folders += [Path(sys.prefix, "include"), Path(sys.base_prefix, "include")]
        return [
            *(f"-isystem{folder}" for folder in folders),
            "-DFMT_HEADER_ONLY=1",
            f"-DSDCWATCH_WORK_HAS_TIMEOUT={int('getTimeout' in work)}",
            f"-DSDCWATCH_WORK_HAS_FUTURE_RESULT={int('hasFutureResult' in work)}",
        ]

    def link_flags(self) -> list[str]:
        folders = (self.folder / "lib", self.headers().parent / "lib")
        return [*(f"-L{folder}" for folder in folders), "-lc10", "-ltorch_cpu", "-ltorch_python"]


def prebuilt_folder() -> Path | None:
    """The folder of the wheel's own `_C.so` for this torch, if it has one."""
    folder = _PACKAGE / "prebuilt" / Torch().key
    return folder if (folder / "_C.so").exists() else None


def compiled_folder() -> Path:
    """The folder of a `_C.so` that was compiled here. Any number of processes may ask at once: one
    compiles, and the others wait for it. Raises `ImportError` with the reason if it fails."""
    if not (_PACKAGE / "src/recipe.json").exists():
        raise ImportError(f"{_PACKAGE} is sdcwatch's source; build it with pip install")
    torch, asked_at = Torch(), time.time()
    recipe = json.loads((_PACKAGE / "src/recipe.json").read_text())
    name = f"{torch.key}-{recipe['sources'][:16]}"
    folder = _cache() / name
    if (folder / "_C.so").exists():
        return folder
    folder.mkdir(exist_ok=True)
    # Some shared file systems have no locks, and there each node compiles for itself.
    with _locked(_own_temporary_folder() / f"{name}.lock"), _locked(folder / "lock"):
        failure = folder / "failure.txt"
        if failure.exists() and failure.stat().st_mtime > asked_at:
            raise ImportError(failure.read_text())
        if "_C.so" not in os.listdir(folder):  # NFS may remember that it was absent.
            try:
                _build_in(folder, torch, recipe)
            except ImportError as error:
                failure.write_text(str(error))
                raise
    return folder


def main() -> None:
    """For `sdcwatch run`, before it starts a job."""
    try:
        _ = prebuilt_folder() or compiled_folder()
    except (ImportError, OSError) as error:
        print(f"sdcwatch: {error}", file=sys.stderr)
        sys.exit(_CANNOT_LOAD)


def _own_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"sdcwatch-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise ImportError(f"{folder} is another user's; set TMPDIR")
    return folder


def _cache() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("SDCWATCH_CACHE") or Path(shared, "sdcwatch"))
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # One that cannot be written may have been filled when its image was built.
    is_usable = os.access(folder, os.W_OK) or any(folder.glob(f"{Torch().key}-*/_C.so"))
    return folder if is_usable else _own_temporary_folder()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with open(path, "a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _build_in(folder: Path, torch: Torch, recipe: Any) -> None:
    note = f"compiling the binding for torch {torch.version}, once, into {folder}; it takes minutes"
    print(f"sdcwatch: {note}\n", end="", file=sys.stderr, flush=True)
    sources = _PACKAGE / "src"
    with tempfile.TemporaryDirectory(dir=folder) as work:
        built, module = Path(work, "_C.so"), Path(work, "module.o")
        _compile(torch, sources, module, [f"-isystem{sources / 'third_party'}"])
        _link(torch, sources, module, [str(_PACKAGE / each) for each in recipe["gpu"]], built)
        built.replace(folder / "_C.so")


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        _fail(f"there is no C++ compiler {command[0]}", "")
    # at::parallel_for is inline, and uses torch's threads only with the flag that torch has.
    return [*command, *([] if "clang" in command[0] else ["-fopenmp"])]


def _flags(torch: Torch, sources: Path) -> list[str]:
    own = [f"-I{sources / name}" for name in ("include", "kernels", "tools")]
    general = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
    return [*general, *own, *torch.compile_flags()]


def _compile(torch: Torch, sources: Path, module: Path, more: list[str]) -> None:
    source = sources / "bindings/torch/module.cpp"
    _call([*_compiler(), *_flags(torch, sources), *more, "-c", str(source), "-o", str(module)])


def _link(torch: Torch, sources: Path, module: Path, gpu: list[str], built: Path) -> None:
    stand_in = [*_flags(torch, sources), str(sources / "bindings/torch/core/no_gpu.cpp")]
    libraries = [*(gpu or stand_in), *torch.link_flags(), "-ldl", "-lrt", "-pthread"]
    _call(
        [
            *_compiler(),
            "-shared",
            "-Wl,--exclude-libs,ALL",
            str(module),
            *libraries,
            "-o",
            str(built),
        ]
    )


def _call(command: list[str]) -> None:
    ended = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if ended.returncode != 0:
        errors = [line for line in ended.stderr.splitlines() if "error" in line]
        _fail("the compiler has failed", "\n".join((errors or ended.stderr.splitlines())[:10]))


def _fail(why: str, details: str) -> NoReturn:
    raise ImportError(
        f"sdcwatch must be compiled for torch {Torch().version}, but {why}. That takes g++ 12 or "
        f"clang 14, as c++ or in CXX, and Python's headers.\n{details}".strip()
    )


def _serve_build() -> None:
    parser = argparse.ArgumentParser(description="Builds the binding for this Python's torch.")
    parser.add_argument("action", choices=["key", "flags", "compile", "link"])
    parser.add_argument("--sources", type=Path)
    parser.add_argument("--module", type=Path)
    parser.add_argument("--out", type=Path)
    given, more = parser.parse_known_args()
    torch = Torch()
    if given.action == "key":
        print(torch.key, end="")
    elif given.action == "flags":
        print(shlex.join(torch.compile_flags()))
    elif given.action == "compile":
        _compile(torch, given.sources, given.module, more)
    else:
        _link(torch, given.sources, given.module, more, given.out)


if __name__ == "__main__":
    try:
        _serve_build()
    except ImportError as error:
        sys.exit(str(error))
