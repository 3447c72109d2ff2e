"""The live numbers of a job, and the line with which it starts."""

import csv
import importlib.util
from pathlib import Path

import pytest
import torch
from jobs import analyze, dump
from loops import ddp_job, train

import sdcwatch


def with_a_fault(out):
    model, optimizer, batches = ddp_job()
    watcher = sdcwatch.watch(model, optimizer, out=out, verify=1)
    before = watcher.metrics()
    train(model, optimizer, batches, 4)
    with sdcwatch.faults.inject("gemm", max_strikes=1):
        train(model, optimizer, batches, 2)
    watcher.close()
    return before, watcher.metrics()


def test_the_metrics_agree_with_the_log(launch, out):
    [(before, after)] = launch(1, with_a_fault, out)

    checked = sum(row["checked"] for row in dump(out, "effort"))
    assert before == {} and {type(value) for value in after.values()} == {float}
    assert (after["sdcwatch/operations_checked"], after["sdcwatch/own_proofs"]) == (checked, 1)
    assert after["sdcwatch/overhead"] == pytest.approx(analyze(out)["overhead"]["share"])
    assert launch.output.startswith(
        "sdcwatch: watching GPT on 1 rank: kernels, NaN; not weights at rest (no replica), "
        f"gradients (no peer); a proof is logged; evidence in {out}\n"
    )


def exported_twice(out, log_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, optimizer, batches = ddp_job()
    watcher = sdcwatch.watch(model, optimizer, out=out)
    for step in range(6):
        train(model, optimizer, batches, 1)
        watcher.record_loss(step)
        if step == 3:
            torch.distributed.barrier()  # It has the log written.
            sdcwatch.to_tensorboard(out, log_dir)
    watcher.close()
    for _ in range(2):
        sdcwatch.to_tensorboard(out, log_dir)
    events = EventAccumulator(str(log_dir / "rank0"), purge_orphaned_data=False).Reload()
    return [event.value for event in events.Scalars("loss")]


def test_exporting_again_adds_only_what_is_new(launch, out, tmp_path):
    pytest.importorskip("tensorboard")

    assert launch(1, exported_twice, out, tmp_path / "runs") == [[0, 1, 2, 3, 4, 5]]


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def under_the_trainer(out):
    import transformers
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from sdcwatch.callbacks.trainer import SdcwatchCallback

    arguments = transformers.TrainingArguments(
        "runs", max_steps=6, logging_steps=3, report_to="tensorboard", use_cpu=True
    )
    data = [{"x": torch.ones(4), "labels": torch.zeros(4)}] * 48
    transformers.Trainer(
        Regression(4, 4), arguments, train_dataset=data, callbacks=[SdcwatchCallback(out=out)]
    ).train()
    [events] = (path.parent for path in Path("runs").rglob("events.*"))
    return [
        event.step
        for event in EventAccumulator(str(events)).Reload().Scalars("train/sdcwatch/own_proofs")
    ]


def under_lightning(out):
    import lightning

    from sdcwatch.callbacks.lightning import SdcwatchCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Regression(4, 4)

        def training_step(self, x):
            return self.net(x, 0)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    logger = lightning.pytorch.loggers.CSVLogger("runs")
    options = {"log_every_n_steps": 3, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        max_steps=6, logger=logger, callbacks=[SdcwatchCallback(out=out)], **options
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(6, 4)))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [int(row["step"]) + 1 for row in csv.DictReader(file) if row["sdcwatch/own_proofs"]]


@pytest.mark.parametrize(
    ("package", "job"), [("transformers", under_the_trainer), ("lightning", under_lightning)]
)
def test_a_callback_watches_the_job_and_feeds_its_logger(launch, out, package, job):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"no {package}")

    [steps] = launch(1, job, out)

    assert steps[:2] == [3, 6] and analyze(out)["steps"] == 6
