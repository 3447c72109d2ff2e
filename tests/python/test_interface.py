"""The package as its users meet it: its names, and the manual's samples."""

import inspect
import os
import re
import types

import pytest
import torch
from jobs import PROGRAM, ROOT, assert_clean, run
from listing import assert_as_listed
from loops import ddp_job, train

import sdcwatch


def described(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from described(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        yield f"class {name}"
        for member in (member for member in vars(thing) if not member.startswith("_")):
            yield from described(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing):
        yield name
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            default = "" if each.default is each.empty else f"={each.default!r}"
            is_placed = each.kind is each.POSITIONAL_OR_KEYWORD
            yield f"{name}({each.name}{default}): {place if is_placed else each.kind.description}"
    elif isinstance(thing, tuple):
        yield from (f"{name} has {value}" for value in thing)
    else:
        yield name


def test_the_package_offers_what_is_listed():
    lines = [*described("sdcwatch", sdcwatch)]
    lines += [f"setting {name}" for name in sdcwatch._runtime.settings.Options.__annotations__]
    lines += [f"fault {name}={value!r}" for name, value in sdcwatch.faults._DEFAULTS.items()]
    lines.append(str(torch.ops.sdcwatch.scan.default._schema))
    lines += [f"variable {name}" for name in sdcwatch._C.variable_names]

    assert_as_listed("python", sorted(lines))


def test_a_job_accepts_every_variable_that_the_program_reads():
    listed = re.findall(r"variable (\w+)", (ROOT / "tests/surface/program.txt").read_text())

    assert listed and set(listed) <= set(sdcwatch._C.variable_names)


def samples_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)


def as_the_manual_does(folder):
    os.chdir(folder)
    model, optimizer, batches = ddp_job()
    names = {"sdcwatch": sdcwatch, "model": model, "optimizer": optimizer, "tensor": torch.ones(4)}
    watching, *others = samples_of("pytorch.md")
    exec(watching, names)
    train(model, optimizer, batches, 3)
    names["watcher"].close()
    torch.distributed.barrier()
    torch.library.define("mylib::fused_mlp", "(Tensor x) -> Tensor")
    torch.library.impl("mylib::fused_mlp", "cpu", torch.relu)
    names |= {"torch": torch, "extension": types.SimpleNamespace(rms_norm=torch.rms_norm)}
    for sample in others + samples_of("verify.md") + samples_of("faults.md"):
        exec(sample, names | {"rank": 2, "step": 100}, names)
    return names["s"].l2_norm, len(names["frame"])


def test_the_manuals_samples_run(launch, tmp_path):
    pytest.importorskip("tensorboard")
    [(norm, rows), _] = launch(2, as_the_manual_does, tmp_path)

    assert (norm, rows > 0) == (2, True)
    assert_clean(tmp_path / "evidence", 3)
    pages = {page.name for page in (ROOT / "docs").glob("*.md") if samples_of(page.name)}
    assert pages == {"pytorch.md", "faults.md", "verify.md", "tutorial.md"}  # See test_tutorial.py.


@pytest.mark.parametrize(("value", "is_off"), [("False", False), ("0", False), ("true", True)])
def test_the_off_switch_reads_as_yaml_writes_it(monkeypatch, out, value, is_off):
    monkeypatch.setenv("SDCWATCH_DISABLE", value)

    sdcwatch.watch(torch.nn.Linear(1, 1), out=out).close()
    told = run(PROGRAM, "run", "--out", out, "--", "sh", "-c", "echo $SDCWATCH_AUTO").stdout

    assert (out.exists(), told) == ((False, "\n") if is_off else (True, "1\n"))
