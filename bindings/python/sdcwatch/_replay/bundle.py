"""Writes a failing product as files that a vendor can run with cuBLAS alone."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._capture.tensor_file import CaptureError, TensorFile, bytes_of
from .._capture.writer import FORMAT as CAPTURE
from . import operation, trace

_CUDA_TYPES = {
    torch.float64: "CUDA_R_64F",
    torch.float32: "CUDA_R_32F",
    torch.float16: "CUDA_R_16F",
    torch.bfloat16: "CUDA_R_16BF",
}
_HEADER = """\
// Written by sdcwatch. d = alpha * a * b + beta * c, where c and d are stored by rows.
constexpr int kRows = {rows}, kColumns = {columns}, kDepth = {depth};
constexpr bool kLeftByColumns = {left}, kRightByColumns = {right};
constexpr double kAlpha = {alpha!r}, kBeta = {beta!r};
constexpr cudaDataType kType = {dtype};
constexpr int kElementBytes = {size};
constexpr cublasComputeType_t kCompute = CUBLAS_COMPUTE_{compute};
"""
_README = """\
A matrix product that one device computes wrongly. It needs CUDA and cuBLAS alone.

    nvcc -o reproduce reproduce.cu -lcublas
    ./reproduce SUSPECT [REFERENCE [RUNS]]      # GPU numbers, as CUDA counts them

Exit status: 0 it did not fail, 1 it failed, 2 it cannot tell. Give a second GPU of the same kind
where there is one: another cuBLAS may round otherwise than the one that made expected.bin.

report.json has the device, the SMs (by %smid) among which the fault is, the versions, the failure
rate and the bits that differed. a.bin, b.bin and c.bin are the operands, as product.h describes
them. observed.bin is the wrong result, and expected.bin is the reference's. The operands are a
small part of a training job's data and weights.
"""


def write(request: Any) -> None:
    rank, suspect = request["rank"], Path(request["suspect"])
    file = TensorFile(trace.path_in(suspect, rank, "-operation"), CAPTURE)
    product = operation.product_of(operation.load(file, torch.device("cpu")))
    wrong, right = (
        TensorFile(trace.path_in(folder, rank), trace.FORMAT)
        for folder in (suspect, Path(request["reference"]))
    )
    if (dtype := product.left.dtype) not in _CUDA_TYPES:
        raise CaptureError(f"a bundle cannot hold a product of {dtype}")
    is_tf32 = file.manifest["settings"].get("cuda.matmul.fp32_precision") == "tf32"
    compute = {torch.float64: "64F", torch.float32: "32F_FAST_TF32" if is_tf32 else "32F"}
    by_columns = [not factor.is_contiguous() for factor in (product.left, product.right)]
    header = _HEADER.format(
        rows=product.left.size(0),
        columns=product.right.size(1),
        depth=product.left.size(1),
        left=str(by_columns[0]).lower(),
        right=str(by_columns[1]).lower(),
        alpha=product.alpha,
        beta=float(product.beta),
        dtype=_CUDA_TYPES[dtype],
        size=dtype.itemsize,
        compute=compute.get(dtype, "32F"),
    )
    observed = wrong.read("kept")
    tensors: dict[str, Tensor] = {
        "a": product.left.t() if by_columns[0] else product.left,
        "b": product.right.t() if by_columns[1] else product.right,
        "c": torch.zeros_like(observed) if product.addend is None else product.addend,
        "observed": observed,
        "expected": right.read("kept"),
    }
    report = {"format": "sdcwatch-bundle", "version": 1} | request["report"]
    report |= {"failure_rate": file.manifest["failure_rate"], "platform": file.manifest["platform"]}

    folder = Path(request["bundle"])
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, tensor in tensors.items():
        packed = tensor.contiguous()
        (folder / f"{name}.bin").write_bytes(bytes_of(packed))
    (folder / "product.h").write_text(header)
    (folder / "README.txt").write_text(_README)
    (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    shutil.copyfile(Path(__file__).with_name("reproduce.cu"), folder / "reproduce.cu")
