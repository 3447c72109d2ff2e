"""The script does not mention sdcwatch."""

import importlib.util
import sys

import claims
import pytest
import torch
from cards import sdcwatch as program
from claims import sites
from faults import weight_at_rest
from jobs import assert_clean, dump, slow, watch_automatically
from loops import ddp_job, train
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


def with_lora(source, folder, steps, resume):
    import peft
    import transformers

    watch_automatically()
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source), lora)
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(256).view(32, 8).tolist()]
    settings = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=2,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        label_names=["labels"],
        remove_unused_columns=False,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")


@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="no PEFT")
def test_the_trainer_resumes_from_the_folder_that_is_printed(launch, out, tmp_path, arguments):
    printed = None
    for steps in (4, 6):
        launch(2, with_lora, arguments[1], tmp_path, steps, printed, env={"SDCWATCH_OUT": out})

        result = program("checkpoint", out)
        printed = result.stdout.strip()
        assert printed == f"{tmp_path}/checkpoint-{steps}"
    assert "before step 4, going by their content" in result.stderr
    assert_clean(out, 6)


def with_lightning(folder):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    watch_automatically()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
    lightning.Trainer(
        accelerator="cpu", max_epochs=2, limit_train_batches=3, logger=False, callbacks=[saving]
    ).fit(BoringModel())


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="no Lightning")
def test_one_of_lightnings_files_is_printed(launch, out, tmp_path):
    launch(1, with_lightning, tmp_path, env={"SDCWATCH_OUT": out})

    assert program("checkpoint", out).stdout == f"{tmp_path}/epoch=1-step=6.ckpt\n"


def with_torchtitans_manager(folder, is_async):
    from torch_checkpointing.checkpoint_manager import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    vars(sys.modules["__main__"]).pop("__file__", None)  # The writer's process would run it again.
    watch_automatically()
    model, optimizer, batches = ddp_job()
    settings = CheckpointManager.Config
    config = settings.with_async_save() if is_async else settings.with_sync_save()
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    manager = config.build()
    train(model, optimizer, batches, 2)
    future = manager.save(str(folder / "step-2"), {"model": model.state_dict()})
    assert (future is not None) == is_async
    if is_async:
        future.result()
    train(model, optimizer, batches, 2)
    manager.close()


@slow
@pytest.mark.skipif(not importlib.util.find_spec("torch_checkpointing"), reason="no torchtitan")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_folder_of_torch_checkpointing_is_printed(launch, out, tmp_path, is_async):
    launch(2, with_torchtitans_manager, tmp_path, is_async, env={"SDCWATCH_OUT": out})

    assert program("checkpoint", out).stdout == f"{tmp_path}/step-2\n"


def primed_as_in_torchtitan():
    from torchtitan.components.optim.utils import init_optim_state

    watch_automatically()
    model, optimizer, batches = ddp_job()
    init_optim_state(optimizer)
    train(model, optimizer, batches, 3)


@slow
@pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="no torchtitan")
def test_the_step_that_creates_an_optimizers_state_is_not_counted(launch, out):
    launch(1, primed_as_in_torchtitan, env={"SDCWATCH_OUT": out})

    assert_clean(out, 3)
