"""Describes the torch to build against. Run as a script, it prints that as JSON, for CMake.

That torch is the one the job will use, so it comes from the environment that is being installed
into, even while pip isolates the build from it.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

_WORK_HEADER = "torch/csrc/distributed/c10d/Work.hpp"


def _describe() -> dict[str, str]:
    import torch

    root = Path(torch.__file__).parent
    # conda keeps the headers in the environment's own folder.
    places = [root / "include", Path(sys.prefix) / "include", Path(sys.base_prefix) / "include"]
    headers = next((place for place in places if (place / _WORK_HEADER).exists()), None)
    if headers is None:
        sys.exit(f"{_WORK_HEADER} is in none of {', '.join(map(str, places))}")
    includes = [headers, headers / "torch/csrc/api/include", *places]
    work = (headers / _WORK_HEADER).read_text()
    definitions = [
        "FMT_HEADER_ONLY=1",
        f"SDCWATCH_WORK_HAS_TIMEOUT={int('getTimeout' in work)}",
        f"SDCWATCH_WORK_HAS_FUTURE_RESULT={int('hasFutureResult' in work)}",
    ]
    if (headers / "fmt").exists():
        includes = includes[:2]
    return {
        "VERSION": str(torch.__version__),
        "CUDA_VERSION": torch.version.cuda or "",
        "INCLUDE_DIRS": ";".join(str(folder) for folder in includes if folder.exists()),
        "LIBRARY_DIRS": f"{root / 'lib'};{headers.parent / 'lib'}",
        "DEFINITIONS": ";".join(definitions),
    }


def find() -> str | None:
    """The JSON of the first torch that is installed.

    One that cannot be built against ends the build, since no other torch would serve the job.
    """
    # pip hides the environment through these. Other installers build in a second one.
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    attempts = [(sys.executable, dict(os.environ)), (sys.executable, unhidden)]
    program = f"python{sys.version_info[0]}.{sys.version_info[1]}"
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if name in os.environ:
            attempts.append((f"{os.environ[name]}/bin/{program}", unhidden))
    for python, environment in attempts:
        if not os.path.exists(python):
            continue
        command = [python, __file__, "--here"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"cannot build against the torch of {python}:\n{result.stderr}")
        if (described := result.stdout.splitlines()[-1]) != "null":
            return described
    return None


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        print(json.dumps(_describe() if find_spec("torch") else None))
    else:
        print(find() or sys.exit(f"{sys.executable} has no torch; install torch first"))
