"""A card is charged only with what no op of the program explains. SCRIPTS sets the mix's size."""

import os
from collections import Counter

import own_work
import pytest
from jobs import analyze
from own_work import DEEDS, RANKS, Plan

IMPORTS = ("own_work",)
SCRIPTS = int(os.environ.get("SCRIPTS", len(DEEDS)))
FIRST = int(os.environ.get("FIRST_SCRIPT", 0))


@pytest.fixture(scope="module")
def run_mix(launch, tmp_path_factory):
    def run(flips):
        """Yields each plan, its verdict, each rank's tensors, and the name of the struck one."""
        for first in range(FIRST, FIRST + SCRIPTS, 50):
            out = tmp_path_factory.mktemp("mix")
            plans = [Plan.draw(seed) for seed in range(first, min(first + 50, FIRST + SCRIPTS))]
            results = launch(RANKS, own_work.run_all, plans, out, flips)
            for plan, ranks in zip(plans, zip(*results, strict=True), strict=True):
                tensors, struck = zip(*ranks, strict=True)
                yield plan, analyze(out / str(plan.seed)), tensors, struck[plan.victim]

    return run


def describe(plan, verdict):
    fields = ("grade", "component", "rank", "first_step", "site", "detail")
    return f"{plan}: {[[f[field] for field in fields] for f in verdict['findings']]}"


def test_no_card_is_charged_with_what_one_ranks_program_did(run_mix):
    tally, wrong = Counter(), []
    for plan, verdict, tensors, _ in run_mix(flips=False):
        findings = verdict["findings"]
        components = sorted({finding["component"] for finding in findings})
        tally[" and ".join(components) or "clean"] += 1
        has_drifted = any(each != tensors[0] for each in tensors)
        is_layer = plan.deed.startswith("midway")
        if (
            not {*components} <= {"software", "unplaced"}
            or any(finding["rank"] not in (None, plan.actor) for finding in findings)
            or (has_drifted and not findings)
            # The first of several deeds may change nothing.
            or (has_drifted and not plan.repeats and (verdict["last_clean_step"] or 0) >= plan.step)
            or (findings and not has_drifted and not is_layer)
        ):
            wrong.append(describe(plan, verdict))
    print(dict(tally))
    assert wrong == []


def test_a_bit_that_flips_with_no_op_behind_it_is_the_cards(run_mix):
    tally, wrong = Counter(), []
    for plan, verdict, _, struck in run_mix(flips=True):
        proofs = [f for f in verdict["findings"] if f["grade"] == "proof" and f["rank"] is not None]
        named = {proof["component"] for proof in proofs if proof["rank"] == plan.victim}
        # The turn of a tensor that takes turns may come only after the deed.
        delay = 4 if "takes turns" in plan.habits else 1
        is_masked = plan.victim == plan.actor and plan.flip_step + delay > plan.step
        outcome = "charged" if "gpu" in named else "named" if named else "missed"
        tally["after its rank's deed" if is_masked else "elsewhere", outcome] += 1
        # Noise is not compared, and nor is what ranks receive once they count steps apart.
        is_unplaced = plan.deed in ("before_drawing_a_number", "reduced_skipping_the_update")
        is_found = outcome == "charged" or (outcome == "named" and is_unplaced)
        if plan.deed == "before_drawing_a_number" and plan.flip_step + delay > plan.step:
            is_found = True  # Two ranks may then depart at once, and the finding lists both.
        is_innocent_charged = any(
            p["component"] == "gpu" and p["rank"] != plan.victim for p in proofs
        )
        if is_innocent_charged or not (is_found or is_masked):
            wrong.append(f"{struck} in {describe(plan, verdict)}")
    print(dict(tally))
    assert wrong == []
