"""Prints the Python that the wheel is being built for, if that has torch. CMake runs it.

pip builds in an environment of its own, and hides the user's through two variables. Other
installers build in a second virtual environment.
"""

import os
import subprocess
import sys

unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
program = f"python{sys.version_info[0]}.{sys.version_info[1]}"
others = [
    f"{os.environ[n]}/bin/{program}" for n in ("VIRTUAL_ENV", "CONDA_PREFIX") if n in os.environ
]
probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
for python in filter(os.path.exists, [sys.executable, *others]):
    if subprocess.run([python, "-c", probe], env=unhidden).returncode == 0:
        print(python, end="")
        break
