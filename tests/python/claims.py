"""What must hold in every framework."""

import os

from jobs import assert_clean, blamed, complaints_in, dump, example, weights_in

STEPS = 14
FAULTY_RANK = 2
FAULTY_STEP = 3


def changes_no_bit_and_is_clean(launch, out, script, arguments, automatic=False):
    arguments = [*arguments, "--steps", STEPS]
    launch(4, example, script, arguments, env={"SDCWATCH_DISABLE": 1, "SDCWATCH_OUT": out})
    unwatched = weights_in(launch.output)
    assert len(unwatched) == 4 and not out.exists()

    env = {"SDCWATCH_OUT": out, "SDCWATCH_VERIFY": os.environ.get("TEST_VERIFY", 0.25)}
    launch(4, example, script, arguments, None, automatic, env=env)

    assert weights_in(launch.output) == unwatched
    assert complaints_in(launch.output) == []
    verdict = assert_clean(out, STEPS)
    assert verdict["coverage"]["statistics"]["reachable"] > 0.25
    assert verdict["coverage"]["conservation"]["checked"] > 0.5
    assert env["SDCWATCH_VERIFY"] == "0" or verdict["coverage"]["recompute"]["reachable"] > 0.9
    return verdict


def sites(out, kind, rank=0):
    return {row["site"] for row in dump(out, kind, rank=rank) if "site" in row and "l2_norm" in row}


def names_the_fault(launch, out, script, arguments, fault, expected, automatic=False):
    """`expected` has the finding's grade, component and site."""
    fault = (fault[0], FAULTY_RANK, FAULTY_STEP, *fault[1:])
    arguments = [*arguments, "--steps", STEPS]
    grade, component, site = expected
    env = {"SDCWATCH_OUT": out}
    if grade == "suspicion":  # Verifying would prove it too, if its sample met that one call.
        env["SDCWATCH_VERIFY"] = 0
    # A call that is not logged by itself has no number, and a fault that spreads has many sites.
    if component == "path" or "--tensor-parallel" in arguments:
        env["SDCWATCH_LOG_BYTES_PER_STEP"] = 1 << 20

    launch(4, example, script, arguments, fault, automatic, env=env)

    assert blamed(out) == [(grade, component, FAULTY_RANK, FAULTY_STEP, site)]
