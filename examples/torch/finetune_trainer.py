"""Fine-tunes a language model with the Hugging Face Trainer.

torchrun --nproc-per-node 2 examples/torch/finetune_trainer.py --steps 20
"""

import sys

import common
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

CONTEXT = 32

options = common.parser(__doc__)
options.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder"
)
options.add_argument("--checkpoints", metavar="FOLDER", help="where to save; by default, nowhere")
options.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2, on GPUs")
options.add_argument("--deterministic", action="store_true", help="get the same bits in each run")
arguments = options.parse_args()

device = common.join_job()
model = AutoModelForCausalLM.from_pretrained(arguments.model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

text = " ".join(arguments.text.read_text(encoding="utf-8").split())
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
if len(tokens) < CONTEXT:
    sys.exit(f"{arguments.text} has {len(tokens)} tokens, but training needs {CONTEXT}")
dataset = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]

trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir=arguments.checkpoints or ".",  # The Trainer creates it even if it saves nothing.
        save_strategy="steps" if arguments.checkpoints else "no",
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=5,
        report_to="none",
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
        ddp_backend=torch.distributed.get_backend(),
        ddp_find_unused_parameters=False,
        fsdp=arguments.fsdp or None,
        full_determinism=arguments.deterministic,
    ),
    train_dataset=dataset,
    data_collator=default_data_collator,  # The rows are equally long, so nothing needs padding.
    processing_class=tokenizer,
)
result = trainer.train()

common.leave_job(model.parameters(), result.training_loss)
