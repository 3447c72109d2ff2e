"""Reads the norms, histograms and losses in an evidence folder."""

import itertools
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._C import Error, Summary
from .._runtime import program

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

_Path = str | os.PathLike[str]
_WRITTEN = ".sdcwatch-written.json"  # In a run of TensorBoard: the last step of each series.
_BINS = len(Summary.bin_edges()) - 1
_KINDS = {
    "gradient": "gradient",
    "activation": "activation",
    "replica": "replica",
    "training_loss": "loss",
}
_COUNTS = ("count", "nan_count", "inf_count", "zero_count")
_REALS = ("l2_norm", "abs_max", "kurtosis", "value")


def to_numpy(
    folder: _Path, *, rank: int | None = None, job: str | None = None
) -> "np.ndarray[Any, Any]":
    """A structured array with a row for each named tensor or loss that was logged.

    Its fields are attempt, rank, step, kind, site, occurrence, one_in, count, nan_count, inf_count,
    zero_count, l2_norm, abs_max, kurtosis, value and histogram. `rank` reads one rank alone, and
    `job` picks one of several jobs in the folder.
    """
    import numpy as np

    fields: list[tuple[Any, ...]] = [("attempt", "i4"), ("rank", "i4"), ("step", "i8")]
    fields += [("kind", object), ("site", object), ("occurrence", "i8"), ("one_in", "i8")]
    fields += [(name, "i8") for name in _COUNTS] + [(name, "f8") for name in _REALS]
    fields += [("histogram", "i8", (_BINS,))]
    rows = (tuple(row[field[0]] for field in fields) for row in _rows(folder, rank, job))
    return np.array(list(rows), dtype=fields)


def to_pandas(folder: _Path, *, rank: int | None = None, job: str | None = None) -> "pd.DataFrame":
    """The rows of `to_numpy`, as a data frame."""
    import pandas as pd

    table = to_numpy(folder, rank=rank, job=job)
    columns = {name: table[name] for name in table.dtype.names or ()}
    return pd.DataFrame(columns | {"histogram": list(table["histogram"])})


def to_tensorboard(
    folder: _Path, log_dir: _Path, *, rank: int | None = None, job: str | None = None
) -> None:
    """Writes the rows of `to_numpy` as a TensorBoard run for each rank, in `log_dir/rankN`.

    Called again, it adds only the steps that are new.
    """
    from torch.utils.tensorboard import SummaryWriter

    for (number, run), rows in itertools.groupby(
        _rows(folder, rank, job), lambda row: (row["rank"], row["run"])
    ):
        notes = Path(log_dir, f"rank{number}", _WRITTEN)
        written = json.loads(notes.read_text()) if notes.exists() else {}
        before = dict(written.setdefault(run, {}))
        writer = None
        try:
            for row in rows:
                series = f"{row['kind']} {row['occurrence']} {row['site']}"
                if row["step"] > before.get(series, -1):
                    writer = writer or SummaryWriter(str(notes.parent))
                    _write(writer, row)
                    written[run][series] = row["step"]
        finally:
            if writer is not None:
                writer.close()
                notes.write_text(json.dumps(written))


def _write(writer: Any, row: dict[str, Any]) -> None:
    if row["kind"] == "loss":
        writer.add_scalar("loss", row["value"], row["step"])
        return
    writer.add_scalar(f"{row['kind']}_norm/{row['site']}", row["l2_norm"], row["step"])
    if counts := [(bin, n) for bin, n in enumerate(row["histogram"]) if n]:
        # In log2 of the magnitude, since TensorBoard's axis is linear. Bin b ends at 2^(2b - 37).
        first, last = counts[0][0], counts[-1][0]
        writer.add_histogram_raw(
            f"log2_magnitude/{row['site']}",
            min=2 * first - 39,
            max=2 * last - 37,
            num=sum(n for _, n in counts),
            sum=sum(n * (2 * bin - 38) for bin, n in counts),
            sum_squares=sum(n * (2 * bin - 38) ** 2 for bin, n in counts),
            bucket_limits=[2 * bin - 37 for bin in range(first, last + 1)],
            bucket_counts=row["histogram"][first : last + 1],
            global_step=row["step"],
        )


def _rows(folder: _Path, rank: int | None, job: str | None) -> Iterator[dict[str, Any]]:
    """Streams the rows from `sdcwatch dump`, so that the log's format has one reader."""
    command = ["dump", str(folder) if "://" in str(folder) else os.path.abspath(folder)]
    command += [] if rank is None else [f"--rank={rank}"]
    command += [] if job is None else [f"--job={job}"]
    with tempfile.TemporaryFile() as errors:
        with program.start(*command, stdout=subprocess.PIPE, stderr=errors) as dump:
            for line in dump.stdout or ():
                entry = json.loads(line)
                if entry["type"] == "rank":
                    run = entry["run"]
                is_loss = entry["type"] == "training_loss"
                if entry["type"] in _KINDS and (
                    is_loss or ("site" in entry and "l2_norm" in entry)
                ):
                    yield _row(entry) | {"run": run}
        if dump.returncode != 0:
            errors.seek(0)
            raise Error(errors.read().decode(errors="replace").strip().removeprefix("sdcwatch: "))


def _row(entry: dict[str, Any]) -> dict[str, Any]:
    row = {name: entry[name] for name in ("attempt", "rank", "step")}
    row |= {name: entry.get(name, 0) for name in _COUNTS}
    row |= {name: math.nan if entry.get(name) is None else entry[name] for name in _REALS}
    return row | {
        "kind": _KINDS[entry["type"]],
        "site": entry.get("site", "loss"),
        "occurrence": entry.get("sequence", 0),
        "one_in": entry.get("one_in", 1),
        "histogram": entry.get("histogram", [0] * _BINS),
    }
