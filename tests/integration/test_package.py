"""A project outside the checkout builds the manual's example."""

import re
import shutil

import pytest
from conftest import BIN, BUILD, CUDASIM, ROOT, analyze, run


@pytest.mark.parametrize("installed", [True, False])
def test_a_program_outside_the_checkout(tmp_path, installed):
    source, build, prefix = (tmp_path / name for name in ("source", "build", "prefix"))
    shutil.copytree(ROOT / "tests/integration/consumer", source)
    (source / "readme.cpp").write_text(
        re.search(r"```cpp\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.S)[1]
    )
    with_cuda = installed and (BIN / "train_cuda").exists()
    options = [f"-DCHECKOUT={ROOT}"]
    if installed:
        run("cmake", "--install", BUILD, "--prefix", tmp_path / "staged")
        (tmp_path / "staged").rename(prefix)
        assert run(prefix / "bin/sdcwatch", "--version").stdout.startswith("sdcwatch ")
        options = [f"-DCMAKE_PREFIX_PATH={prefix}"]
    if with_cuda:
        options += [
            "-DWITH_CUDA=ON",
            "-DCMAKE_CUDA_ARCHITECTURES=80",
            "-DCMAKE_CUDA_RUNTIME_LIBRARY=Shared",
        ]
    run("cmake", "-S", source, "-B", build, *options)
    run("cmake", "--build", build, "-j2")

    for rank in range(3):
        run(build / "readme", cwd=tmp_path, env={"RANK": str(rank), "WORLD_SIZE": "3"})
    assert analyze(tmp_path / "evidence")["verdict"] == "clean"
    if with_cuda and CUDASIM.exists():
        run(CUDASIM, "--arch", "80", build / "on_gpu")
