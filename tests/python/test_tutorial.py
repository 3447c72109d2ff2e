"""Does what docs/tutorial.md says, and holds the output against the page."""

import os
import re
import sys
from pathlib import Path

from jobs import ROOT, run

BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M)


def outline(line):
    """A line's first words, without the numbers and paths that differ from run to run."""
    return " ".join(re.sub(r"/\S+|-?\d[\d.]*", "N", line).split()[:3])


def test_the_tutorial_ends_with_the_weights_of_a_healthy_job(tmp_path):
    (_, script), *steps = BLOCKS
    (tmp_path / "train.py").write_text(script)
    commands, shown = steps[::2], steps[1::2]
    session = "exec 2>&1; set -e\n" + "echo @@\n".join(text for _, text in commands)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    outputs = run("sh", "-c", session, cwd=tmp_path, env=path).stdout.split("@@\n")

    for output, (_, sample) in zip(outputs, shown, strict=True):
        printed = set(map(outline, output.splitlines()))
        assert [line for line in sample.splitlines() if outline(line) not in printed] == [], output
    healthy, drill, _, healed, _ = (re.findall(r"add up to (\S+)", each) for each in outputs)
    assert healed[-1] == healthy[0] != drill[0]
    assert re.search(r"\(step \d+\), on a spare GPU, without card1", outputs[3])
