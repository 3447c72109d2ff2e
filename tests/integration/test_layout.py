"""Dependencies point one way."""

import re

import pytest
from conftest import ROOT

LIBRARY = "detail scan ring evidence monitor verify faults judge kernels cuda nccl cublas"
PROGRAM = "common store runbooks job site report cli"


@pytest.mark.parametrize(
    ("folders", "order", "include"),
    [
        (["include/sdcwatch", "kernels/sdcwatch"], LIBRARY.split(), r"#include <sdcwatch/(\w+)/"),
        (["tools"], PROGRAM.split(), r'#include "(\w+)/'),
    ],
    ids=["library", "program"],
)
def test_a_part_includes_only_those_before_it(folders, order, include):
    parts = [part for folder in folders for part in (ROOT / folder).iterdir() if part.is_dir()]
    assert sorted(part.name for part in parts) == sorted(order)
    for part in parts:
        later = set(order[order.index(part.name) + 1 :])
        for source in part.rglob("*.[ch]*"):
            assert not later & set(re.findall(include, source.read_text())), source
