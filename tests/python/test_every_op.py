"""Torch's own catalogue of ops and their awkward inputs, with every call verified."""

import warnings

import pytest
import torch
from jobs import analyze, dump, slow
from torch.utils._pytree import tree_leaves

import sdcwatch

pytestmark = slow
pytest.importorskip("expecttest", reason="torch's catalogue of ops needs expecttest")

IMPORTS = ("torch.testing._internal.common_methods_invocations",)
SAMPLES = 12
# These return or read memory that nobody has written.
UNDEFINED = ("empty", "resize", "as_strided", "linalg.lstsq", "linalg.ldl_factor", "rrelu")
LEFT_OUT = (*UNDEFINED, "jiterator")


def bits_of(values):
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    dense = (each.detach().to_dense().resolve_conj().resolve_neg() for each in tensors)
    return [
        each.clone(memory_format=torch.contiguous_format)
        .reshape(-1)
        .view(torch.uint8)
        .numpy()
        .tobytes()
        for each in dense
        if each.numel()
    ]


def outcome_of(op, sample):
    """Its results, its arguments afterwards, their gradients and the generator's state."""
    arguments = (sample.input, sample.args, sample.kwargs)
    results = op(sample.input, *sample.args, **sample.kwargs)
    outputs = [t for t in tree_leaves(results) if getattr(t, "requires_grad", False)]
    inputs = [t for t in tree_leaves(arguments) if getattr(t, "requires_grad", False)]
    gradients = ()
    if outputs and inputs and all(t.layout == torch.strided for t in outputs):
        seeds = [torch.rand_like(t) for t in outputs]
        gradients = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    return bits_of((results, arguments, gradients, torch.get_rng_state()))


def all_ops(out, dtype, threads):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    watcher = sdcwatch.watch(torch.nn.Identity(), out=out, verify=1) if out else None
    outcomes = {}
    for op in op_db:
        if any(name in op.name for name in LEFT_OUT) or not op.supports_dtype(dtype, "cpu"):
            continue
        has_backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        if watcher:
            watcher.step()
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_backward))
        for index in range(0, len(samples), max(1, len(samples) // SAMPLES)):
            try:
                outcomes[op.full_name, index] = outcome_of(op, samples[index])
            except (RuntimeError, TypeError) as error:
                outcomes[op.full_name, index] = type(error)
    return outcomes


@pytest.mark.parametrize(("dtype", "threads"), [(torch.float32, 1), (torch.bfloat16, 2)], ids=str)
def test_no_op_changes_a_bit_or_differs_from_its_second_run(launch, out, dtype, threads):
    [unwatched] = launch(1, all_ops, None, dtype, threads)
    [watched] = launch(1, all_ops, out, dtype, threads)

    assert [key for key in unwatched if watched[key] != unwatched[key]] == []
    assert {row["site"] for row in dump(out, "trial") if row["ruling"] != "agreed"} == set()
    assert analyze(out)["findings"] == []
    assert {gap["kind"] for gap in analyze(out)["gaps"]} == {"unwatched"}  # It has no model.
    assert len({row["site"] for row in dump(out, "kernel") if row["checked_ns"]}) > 300
