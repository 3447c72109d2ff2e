"""Describes the torch to build against. Run as a script, it prints that as JSON, for CMake.

That torch is the one the job will use, so it comes from the environment that is being installed
into, even while pip isolates the build from it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def _describe() -> dict[str, str]:
    import torch

    root = Path(torch.__file__).parent
    # conda keeps them in the environment's own folders, and links to some from the package.
    includes = [root / "include", root / "include/torch/csrc/api/include"]
    if not (root / "include/fmt").exists():
        includes.append(Path(sys.prefix) / "include")
    work = (root / "include/torch/csrc/distributed/c10d/Work.hpp").read_text()
    definitions = [
        "FMT_HEADER_ONLY=1",
        f"SDCWATCH_WORK_HAS_TIMEOUT={int('getTimeout' in work)}",
        f"SDCWATCH_WORK_HAS_FUTURE_RESULT={int('hasFutureResult' in work)}",
    ]
    return {
        "VERSION": str(torch.__version__),
        "CUDA_VERSION": torch.version.cuda or "",
        "INCLUDE_DIRS": ";".join(map(str, includes)),
        "LIBRARY_DIRS": f"{root / 'lib'};{Path(sys.prefix) / 'lib'}",
        "DEFINITIONS": ";".join(definitions),
    }


def find() -> str | None:
    """The JSON of the first torch that can be imported."""
    # pip hides the environment through these. Other installers build in a second one.
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    attempts = [(sys.executable, dict(os.environ)), (sys.executable, unhidden)]
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if name in os.environ:
            attempts.append(
                (
                    f"{os.environ[name]}/bin/python{sys.version_info[0]}.{sys.version_info[1]}",
                    unhidden,
                )
            )
    for python, environment in attempts:
        if os.path.exists(python):
            command = [python, __file__, "--here"]
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            if result.returncode == 0:
                return result.stdout.splitlines()[-1]
    return None


if __name__ == "__main__":
    found = json.dumps(_describe()) if sys.argv[1:] == ["--here"] else find()
    if found is None:
        sys.exit(f"{sys.executable} cannot import torch; install torch first")
    print(found)
