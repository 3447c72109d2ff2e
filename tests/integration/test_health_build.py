"""Where the build takes nvml.h from. The download is from a local file."""

import hashlib
import tarfile
from pathlib import Path

import pytest
from conftest import ROOT, run
from nodes import nvml_header

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(example NONE)
include({ROOT}/cmake/Nvml.cmake)
function(target_include_directories target system private folder)
  file(COPY_FILE ${{folder}}/nvml.h ${{PROJECT_BINARY_DIR}}/outcome)
endfunction()
function(target_compile_definitions target private definition)
  file(WRITE ${{PROJECT_BINARY_DIR}}/outcome ${{definition}})
endfunction()
sdcwatch_use_nvml_header(example)
"""


def configure(folder: Path, installed: str, download: str) -> tuple[str, str]:
    """Returns the header that was chosen or else the macro, and what CMake warned of."""
    (folder / "CMakeLists.txt").write_text(PROJECT)
    (folder / "usr/include").mkdir(parents=True)
    (folder / "usr/include/nvml.h").write_text(installed)
    archive = folder / "nvml.tar"
    with tarfile.open(archive, "w") as tar:
        tar.add(nvml_header(), "archive/include/nvml.h")
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    if download == "damaged":
        archive.write_text("<html>")
    elif download == "absent":
        archive.unlink()
    result = run(
        *("cmake", "-S", folder, "-B", folder / "out"),
        f"-DCMAKE_FIND_ROOT_PATH={folder}",
        "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY",
        f"-DSDCWATCH_NVML_URL={archive.as_uri()}",
        f"-DSDCWATCH_NVML_SHA256={checksum}",
    )
    return (folder / "out/outcome").read_text(), " ".join(result.stderr.split())


def old_header() -> str:
    return nvml_header().read_text().replace("NVML_FI_DEV_GET_GPU_RECOVERY_ACTION", "ABSENT")


def test_a_recent_header_is_used_without_a_download(tmp_path: Path) -> None:
    installed = nvml_header().read_text() + "// The installed one.\n"

    assert configure(tmp_path, installed, "whole") == (installed, "")


def test_an_old_header_is_passed_over_for_the_download(tmp_path: Path) -> None:
    assert configure(tmp_path, old_header(), "whole")[0] == nvml_header().read_text()


@pytest.mark.parametrize("download", ["absent", "damaged"])
def test_the_build_goes_on_without_a_header(tmp_path: Path, download: str) -> None:
    outcome, warnings = configure(tmp_path, old_header(), download)

    assert outcome == "SDCWATCH_NO_NVML"
    assert "will skip the checks that need NVML" in warnings
    assert ("its checksum is wrong" in warnings) == (download == "damaged")
