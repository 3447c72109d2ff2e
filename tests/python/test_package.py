"""Installs the package into a new environment outside the checkout, which borrows this torch."""

import ast
import importlib.util
import json
import shutil
import sys
import venv
from pathlib import Path

import pytest
from jobs import EXAMPLES, ROOT, run, slow

SITE = Path(importlib.util.find_spec("torch").origin).parents[1]


def new_environment(folder):
    venv.create(folder / "env")
    [site] = (folder / "env").glob("lib/python*/site-packages")
    (folder / "borrowed").mkdir()
    for entry in SITE.iterdir():
        if "sdcwatch" not in entry.name:
            (folder / "borrowed" / entry.name).symlink_to(entry)
    (site / "borrowed.pth").write_text(f"{folder / 'borrowed'}\n")
    return folder / "env/bin"


def assert_main_job_runs(bin, folder):
    shutil.copytree(EXAMPLES, folder / "job")
    torchrun = [
        bin / "python",
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        3,
    ]
    job = [
        "job/demo.py",
        "--text",
        "job/common.py",
        "--steps",
        8,
        "--faulty-rank",
        1,
        "--fault",
        "optimizer",
        "--faulty-step",
        4,
    ]

    result = run(bin / "sdcwatch", "run", "--out", "evidence", "--", *torchrun, *job, cwd=folder)

    assert "proof at step 4: rank 1 on" in result.stderr and "gap:" not in result.stderr
    assert not list(bin.parent.glob("lib/python*/site-packages/torch"))


def test_the_wheel_runs_the_main_job(tmp_path):
    wheels = list((ROOT / "build/wheel").glob("*.whl"))
    if not wheels or not Path(sys.prefix).is_relative_to(ROOT):
        pytest.skip("make wheel has not built one for this Python")
    bin = new_environment(tmp_path)

    run(bin / "python", "-m", "pip", "install", "--no-index", *wheels)

    assert_main_job_runs(bin, tmp_path)
    [package] = bin.parent.glob("lib/python*/site-packages/sdcwatch")
    assert (package / "py.typed").exists() and (package / "_C.pyi").exists()


@slow
@pytest.mark.parametrize("offline", [False, True])
def test_a_git_url_builds_against_the_installed_torch(tmp_path, offline):
    bin = new_environment(tmp_path)
    options = []
    if offline:  # As in an NGC image: a pre-release that no index has, pinned by constraints.
        [described] = (tmp_path / "borrowed").glob("torch-*.dist-info")
        version = "2.99.0a0+1234abc.nv26.12"
        pretended = tmp_path / f"borrowed/torch-{version}.dist-info"
        pretended.mkdir()
        shutil.copy(described / "entry_points.txt", pretended)  # Torch finds gloo through it.
        described.unlink()
        (pretended / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        )
        (tmp_path / "constraints.txt").write_text(f"torch=={version}\n")
        options = ["--no-index", "--no-build-isolation", "-c", tmp_path / "constraints.txt"]

    run(bin / "python", "-m", "pip", "install", *options, f"git+file://{ROOT}", cwd=tmp_path)

    assert_main_job_runs(bin, tmp_path)


def test_the_build_finds_headers_where_conda_keeps_them_and_takes_no_other_torch(tmp_path):
    venv.create(tmp_path)
    [site] = tmp_path.glob("lib/python*/site-packages")
    (site / "torch.py").write_text('__version__ = "2.12.0"\nclass version: cuda = None\n')
    find = [tmp_path / "bin/python", ROOT / "bindings/build_backend/find_torch.py"]

    refused = run(*find, status=1, env={"VIRTUAL_ENV": sys.prefix})
    header = tmp_path / "include/torch/csrc/distributed/c10d/Work.hpp"
    header.parent.mkdir(parents=True)
    header.touch()
    found = json.loads(run(*find).stdout)

    assert "Work.hpp is in none of" in refused.stderr
    assert found["VERSION"] == "2.12.0"
    assert found["INCLUDE_DIRS"].split(";")[0] == str(tmp_path / "include")


def test_the_stubs_match_the_extension():
    import sdcwatch  # The other tests need none installed.

    def names(body):
        for node in body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.AnnAssign):
                yield node.target.id
            elif isinstance(node, ast.Assign):  # A member of an enum.
                yield from (node.targets[0].id, "name", "value")

    def public(things):
        return {name for name in things if not name.startswith("_")}

    stubs = ast.parse(Path(sdcwatch.__file__).with_name("_C.pyi").read_text()).body
    assert public(names(stubs)) == public(vars(sdcwatch._C))
    for node in stubs:
        if isinstance(node, ast.ClassDef):
            assert public(names(node.body)) == public(vars(getattr(sdcwatch._C, node.name)))
    assert public(vars(sdcwatch)) == set(sdcwatch.__all__)
