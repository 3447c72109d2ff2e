"""The table of patches, held against the installed frameworks."""

import functools
import importlib
import importlib.util
import inspect
import pickle
import sys

import pytest
import torch
from jobs import analyze, assert_clean, run
from loops import ddp_job, train
from torch import nn

import sdcwatch
from sdcwatch._runtime.patch_table import PATCHES

LIBRARIES = sorted({patch.module.partition(".")[0] for patch in PATCHES})


def stored_at(patch):
    """What the module or class itself holds. It fails if the target is absent."""
    *parents, name = patch.path.split(".")
    return vars(functools.reduce(getattr, parents, sys.modules[patch.module]))[name]


def signature_of(function):
    try:
        return inspect.signature(function)
    except ValueError:  # It is written in C++.
        return None


def watched_with(library):
    patches = [p for p in PATCHES if p.module.partition(".")[0] == library]
    if library == "megatron":
        importlib.import_module("megatron_on_cpu")
        # Newer releases take their async writer from nvidia-resiliency-ext.
        patches = [patch for patch in patches if importlib.util.find_spec(patch.module)]
    for patch in patches:
        importlib.import_module(patch.module)
    patches = [patch for patch in patches if patch.condition()]
    before = list(map(stored_at, patches))
    model, optimizer, batches = ddp_job()

    with sdcwatch.watch(model, optimizer):
        train(model, optimizer, batches, 2)
        for patch, original in zip(patches, before, strict=True):
            patched = stored_at(patch)
            assert (patched is original) == (patch.wrapper is None), patch.path
            if patch.wrapper is not None:
                assert signature_of(patched) == signature_of(original), patch.path
                assert patched.__name__ == original.__name__
                for pickler in filter(importlib.util.find_spec, ("pickle", "cloudpickle")):
                    pickled = importlib.import_module(pickler).dumps(patched)
                    assert pickle.loads(pickled) is patched and b"sdcwatch" not in pickled

    assert list(map(stored_at, patches)) == before
    assert not [finder for finder in sys.meta_path if "sdcwatch" in type(finder).__module__]
    return len(patches)


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_target_is_there_and_stays_picklable_and_is_put_back(launch, out, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"no {library}")

    assert launch(1, watched_with, library, env={"SDCWATCH_OUT": out}) != [0]

    assert_clean(out, 2)


def with_renamed_targets():
    model, optimizer, batches = ddp_job()
    del nn.parallel.distributed._DDPJoinHook
    del torch.amp.GradScaler.step
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 3)


def test_each_renamed_target_is_a_gap_that_names_it(launch, out):
    launch(1, with_renamed_targets, env={"SDCWATCH_OUT": out})

    verdict = analyze(out)
    assert verdict["steps"] == 3 and verdict["verdict"] != "clean"
    details = " ".join(gap["detail"] for gap in verdict["gaps"])
    assert "torch.amp.GradScaler.step is missing" in details
    assert "torch.nn.parallel.distributed._DDPJoinHook.main_hook is missing" in launch.output


def importing_later(folder):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 1)
    sys.path.insert(0, str(folder))
    import deepspeed

    train(model, optimizer, batches, 1)
    return hasattr(deepspeed.DeepSpeedEngine.backward, "__wrapped__")


def test_a_library_is_checked_once_its_import_is_complete(launch, out, tmp_path):
    (tmp_path / "deepspeed.py").write_text(
        "import safetensors.torch\n"  # It has patches too, and is complete first.
        "class DeepSpeedEngine:\n"
        "    def forward(self): ...\n"
        "    def backward(self): ...\n"
        "    def save_checkpoint(self): ...\n"
    )

    assert launch(1, importing_later, tmp_path, env={"SDCWATCH_OUT": out}) == [True]

    [gap] = analyze(out)["gaps"]
    assert "deepspeed.DeepSpeedEngine._take_model_step is missing" in gap["detail"]
    assert launch.output.count("is missing") == 1


def test_a_rename_in_dynamo_does_not_break_the_import(out):
    script = (
        "import torch, torch._dynamo\n"
        "frames = torch._C._dynamo.eval_frame\n"
        "del frames._FrameExecStrategy\n"
        "import sdcwatch\n"
        "sdcwatch.watch(torch.nn.Linear(1, 1)).step()\n"
    )

    run(sys.executable, "-c", script, env={"SDCWATCH_OUT": out})

    assert any("_FrameExecStrategy is missing" in gap["detail"] for gap in analyze(out)["gaps"])


def with_a_local_stage():
    import cloudpickle
    from torch.distributed.pipelining import PipelineStage

    class Stage(PipelineStage):
        def _prepare_forward_infra(self, session):
            return session

    with sdcwatch.watch(nn.Linear(1, 1)):
        assert hasattr(Stage._prepare_forward_infra, "__wrapped__")
        assert Stage._prepare_forward_infra(None, session=1) == 1
        pickled = cloudpickle.dumps(Stage._prepare_forward_infra)
    return pickle.loads(pickled)(None, 2), Stage._prepare_forward_infra(None, 3)


def test_a_scripts_own_override_can_be_pickled_by_value(launch, out):
    pytest.importorskip("cloudpickle")

    assert launch(1, with_a_local_stage, env={"SDCWATCH_OUT": out}) == [(2, 3)]


class Fails(torch.optim.SGD):
    def step(self, fails=False):
        if fails:
            raise MemoryError
        super().step()


class Outer(torch.optim.SGD):
    """It steps another optimizer, and gets over a first try that fails."""

    def step(self):
        with pytest.raises(MemoryError):
            self.inner.step(fails=True)
        self.inner.step()


def with_steps_that_raise(is_nested):
    model, _, batches = ddp_job()
    torch.optim.SGD(model.parameters())  # Torch hooks a class at its first instance.
    optimizer = inner = Fails(model.parameters())
    if is_nested:
        optimizer = Outer(model.parameters())
        optimizer.inner = inner
    sdcwatch.watch(model, optimizer)
    for _ in range(4):
        try:
            inner.step(fails=True)
        except MemoryError:
            train(model, optimizer, batches, 1)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_step_that_raises_is_not_counted_and_later_ones_are(launch, out, is_nested):
    launch(2, with_steps_that_raise, is_nested, env={"SDCWATCH_OUT": out})

    assert_clean(out, 4)
