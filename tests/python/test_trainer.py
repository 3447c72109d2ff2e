"""The script does not mention sdcwatch."""

import importlib.util

import claims
import pytest
from claims import sites
from faults import weight_at_rest
from jobs import dump
from tiny_model import save_tiny_model

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="no Trainer")
IMPORTS = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "deepspeed")

SCRIPT = "finetune_trainer.py"


@pytest.fixture(scope="module")
def arguments(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    launch(1, save_tiny_model, folder)
    return ["--model", folder]


def test_watching_changes_no_bit_and_a_healthy_run_is_clean(launch, out, arguments):
    claims.changes_no_bit_and_is_clean(launch, out, SCRIPT, arguments, automatic=True)

    assert "transformer.h.1.mlp.c_fc.weight" in sites(out, "gradient") & sites(out, "replica")
    assert {"transformer.h.0", "transformer.ln_f", "lm_head"} <= sites(out, "activation")
    assert [row["step"] for row in dump(out, "training_loss")] == list(range(claims.STEPS))


def test_a_fault_is_named_with_its_rank_step_and_site(launch, out, arguments):
    expected = ("proof", "gpu", "transformer.wte.weight")
    claims.names_the_fault(
        launch, out, SCRIPT, arguments, (weight_at_rest, (384, 32)), expected, automatic=True
    )
