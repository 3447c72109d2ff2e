"""Installs the package into a new environment outside the checkout, which borrows this torch."""

import ast
import importlib.util
import shutil
import sys
import textwrap
import venv
from pathlib import Path

import pytest
from jobs import EXAMPLES, PROGRAM, ROOT, run, slow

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


def test_headers_are_found_where_conda_keeps_them(tmp_path):
    venv.create(tmp_path)
    [site] = tmp_path.glob("lib/python*/site-packages")
    (site / "torch").mkdir()
    (site / "torch/__init__.py").touch()
    (site / "torch/version.py").write_text('__version__ = "2.12.0"\n')
    script = [tmp_path / "bin/python", ROOT / "bindings/python/_sdcwatch_binding.py"]

    refused = run(*script, "flags", status=1)
    header = tmp_path / "include/torch/csrc/distributed/c10d/Work.hpp"
    header.parent.mkdir(parents=True)
    header.touch()

    assert "Work.hpp is in none of" in refused.stderr
    assert run(*script, "flags").stdout.startswith(f"-isystem{tmp_path}/include ")
    assert run(*script, "key").stdout.endswith("-torch2.12.0-conda")


def test_a_python_with_torch_but_no_sdcwatch_is_refused_and_one_with_neither_is_not(tmp_path):
    python = new_environment(tmp_path) / "python"
    command = (PROGRAM, "run", "--out", tmp_path / "evidence", "--", python, "-c", "print('ran')")

    assert "has torch, but not sdcwatch" in run(*command, status=2).stderr
    next(tmp_path.glob("env/lib/*/site-packages/borrowed.pth")).unlink()
    assert run(*command).stdout == "ran\n"


@pytest.mark.parametrize("status", [0, 1])
def test_of_many_ranks_that_start_together_one_compiles(tmp_path, status):
    package = Path(importlib.util.find_spec("sdcwatch").origin).parent
    (tmp_path / "sdcwatch").mkdir()
    (tmp_path / "sdcwatch/src").symlink_to(package / "src")
    shutil.copy(package.with_name("_sdcwatch_binding.py"), tmp_path)
    # The compiler's last argument is its output. It ends once all the ranks have asked.
    (tmp_path / "c++").write_text(f"""
        echo >>calls; until [ "$(ls asked | wc -l)" = 40 ]; do sleep 0.05; done; sleep 0.5
        for out; do :; done; echo built >"$out"; exit {status}
        """)
    (tmp_path / "asked").mkdir()
    script = textwrap.dedent("""
        import os, _sdcwatch_binding as binding
        for rank in range(40):
            if os.fork() == 0:
                os.environ["TMPDIR"] = os.path.abspath(f"node{rank // 8}")
                os.makedirs(os.environ["TMPDIR"], exist_ok=True)
                os.mkdir(f"asked/{rank}")
                try:
                    os.write(1, (binding.compiled_folder() / "_C.so").read_bytes())
                except ImportError:
                    os.write(1, b"failed\\n")
                os._exit(0)
        """)

    result = run(
        sys.executable,
        "-c",
        script,
        cwd=tmp_path,
        env={"CXX": "sh c++", "SDCWATCH_CACHE": tmp_path / "cache"},
    )

    assert result.stdout == ("failed\n" if status else "built\n") * 40
    assert (tmp_path / "calls").read_text() == "\n" * (
        1 if status else 2
    )  # To compile, and to link.


@slow
def test_for_another_torch_the_binding_is_compiled_before_the_job(tmp_path):
    bin = new_environment(tmp_path)
    run(bin / "python", "-m", "pip", "install", "--no-index", *(ROOT / "build/wheel").glob("*.whl"))
    shutil.rmtree(next(bin.parent.glob("lib/python*/site-packages/sdcwatch/prebuilt")))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDCWATCH_CACHE", str(tmp_path / "cache"))
        assert_main_job_runs(bin, tmp_path)

    assert len(list(tmp_path.glob("cache/*/_C.so"))) == 1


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
