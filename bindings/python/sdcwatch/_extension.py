"""Imports the extension `_C` that fits the installed torch. It must come before all else."""

import importlib
import sys

import _sdcwatch_binding


def _load() -> None:
    prebuilt = _sdcwatch_binding.prebuilt_folder()
    importlib.import_module("torch")  # The extension needs its libraries.
    folders = sys.modules["sdcwatch"].__path__
    if prebuilt is not None:
        folders.append(str(prebuilt))
        try:
            importlib.import_module("sdcwatch._C")
            return
        except ImportError as error:
            if "GLIBC" not in str(error):  # Otherwise this host's C++ library is older than ours.
                raise
            folders.pop()
    folders.append(str(_sdcwatch_binding.compiled_folder()))
    importlib.import_module("sdcwatch._C")


_load()
