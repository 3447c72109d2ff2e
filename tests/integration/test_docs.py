"""The manual's links, commands and C++ samples. tests/python runs its Python."""

import os
import re
import shutil
import time

import pytest
from conftest import BIN, CUDASIM, ROOT, analyze, needs_cuda, needs_cudasim, run
from usage import assert_has_options

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES += sorted((ROOT / "docs/internals").glob("*.md"))
# These need a cluster, a GPU, the package or a word of the reader's own. Other tests run them.
ELSEWHERE = re.compile(
    r"sdcwatch (run|replay|compare|export|diagnose|health|checkpoint|completion|fleet (serve|test"
    r"|retire))\b|--node |\bDIR|/etc/|status healed"
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands_in(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    is_ours = re.compile(r"(^|\(|^\w+=\w+ )sdcwatch ").search
    return [line.split(" # ")[0].strip() for line in lines if is_ours(line)]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page, path)
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


@pytest.mark.parametrize("page", [*filter(commands_in, PAGES)], ids=lambda page: page.stem)
def test_a_pages_commands_run_or_at_least_have_their_options(page, fleet):
    fleet.use_hook()
    fleet.set({"remedies.reset": ["true"]})
    shutil.copytree(ROOT / "tests/data/v1/training", fleet.folder / "evidence")
    shutil.copy(ROOT / "tests/data/servers.csv", fleet.folder)
    fleet.ail("gpu-3", "ecc")
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "SDCWATCH_FLEET_CONFIG": str(fleet.config)}

    for line in commands_in(page):
        for command, rest in re.findall(
            r"sdcwatch ((?:fleet |health |incidents )?\w+)([^&]*)", line
        ):
            assert_has_options(command, re.sub(r"'.*?'| -- .*", "", rest))
        if not ELSEWHERE.search(line):
            line = line.replace("2026-01", time.strftime("%Y-%m", time.gmtime()))
            result = run("sh", "-c", line, status=None, cwd=fleet.folder, env=env)
            assert result.returncode in (0, 1), line + result.stderr


@needs_cuda
@needs_cudasim
def test_the_cpp_samples_compile_and_run(tmp_path):
    # test_package.py builds the one that is a whole program.
    samples = [block for page in PAGES for block in blocks(page, "cpp") if "main()" not in block]
    includes = [line for block in samples for line in re.findall(r"^#include.*\n", block, re.M)]
    bodies = [re.sub(r"(?m)^#include.*\n", "", block) for block in samples]
    (tmp_path / "includes.inc").write_text("".join(includes))
    (tmp_path / "samples.inc").write_text("".join(f"{{\n{body}}}\n" for body in bodies))
    folders = [f"-I{path}" for path in (tmp_path, ROOT / "include", ROOT / "kernels")]
    source = ROOT / "tests/integration/samples.cu"
    options = ("-std=c++20", "-arch=compute_90", "-Xcicc=-O0", "-cudart=shared", "-lnccl", "-lfmt")

    run("nvcc", *folders, source, *options, "-o", tmp_path / "samples")
    run(CUDASIM, tmp_path / "samples", cwd=tmp_path)

    assert len(samples) >= 6
    assert analyze(tmp_path / "evidence")["steps"] == 1
