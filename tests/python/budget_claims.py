"""What must hold of the budget on any device. `launch` starts the ranks."""

import statistics

import budget_jobs
import pytest
from budget_jobs import LOOPS, STEPS
from jobs import analyze, assert_clean, dump


def recorded(out, rank):
    rows = {}
    for row in dump(out, "gradient", "activation", "training_loss", rank=rank):
        if "fold" not in row:
            rows.setdefault((row["step"], row.get("site", "loss")), []).append(row)
    return rows


def norms_are_the_ranks_own(launch, out, loop):
    expected = launch(2, budget_jobs.accumulate, out, loop)

    assert_clean(out, STEPS)
    for rank in range(2):
        found = recorded(out, rank)
        assert found.keys() == expected[rank].keys()
        for (step, site), norms in expected[rank].items():
            is_weight = site.endswith(("weight", "bias"))
            if is_weight and step < 2:  # It has yet to learn how many microbatches a step has.
                continue
            rows = found[step, site]
            assert [r.get("l2_norm", r.get("value")) for r in rows] == pytest.approx(
                norms, rel=1e-4
            )
            assert len(rows) == (1 if is_weight and LOOPS[loop] else budget_jobs.MICROBATCHES)
            assert not any("one_in" in row for row in rows)


def samples_are_marked_and_near_the_truth(launch, out):
    expected = launch(2, budget_jobs.wide, out)

    assert analyze(out)["findings"] == []
    ratios = []
    for (step, site), [row] in recorded(out, 0).items():
        is_sampled = step > 0 and not site.endswith(("bias", "loss"))
        assert (row.get("one_in", 1) > 1) == is_sampled, (step, site)
        norm = row.get("l2_norm", row.get("value"))
        [truth] = expected[0][step, site]
        if is_sampled:
            ratios.append(norm / truth)
        else:
            assert norm == pytest.approx(truth, rel=1e-4)
        if site.endswith("weight"):
            assert row["count"] == 512 * 512
    # With no budget a sample is a few rows, and a gradient's rows differ severalfold.
    assert all(0.25 < ratio < 4 for ratio in ratios)
    assert statistics.fmean(ratio**2 for ratio in ratios) == pytest.approx(1, abs=0.3)


def the_first_rank_with_a_nan_is_named(launch, out, loop, microbatches):
    launch(2, budget_jobs.wide, out, STEPS, "forward", loop, microbatches)

    [finding] = analyze(out)["findings"]
    assert (finding["grade"], finding["rank"], finding["first_step"]) == ("suspicion", 1, 3)
