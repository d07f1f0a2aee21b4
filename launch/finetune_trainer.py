"""Fine-tune a causal LM with transformers' Trainer.

accelerate launch --config_file configs/ddp/accelerate.yaml launch/finetune_trainer.py \\
    --model distilbert/distilgpt2 --text my.txt --recipe configs/recipes/finetuning.yaml --output out
"""

import tempfile

import torch
from common import argument_parser, read_sequences
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import distgroups as dg


class StopEarly(TrainerCallback):
    def on_step_end(self, _, state, control, **kwargs):
        if state.global_step == args.stop_after:
            control.should_save = control.should_training_stop = True


args = argument_parser(__doc__).parse_args()
training = TrainingArguments(
    tempfile.mkdtemp() if "://" in args.output else f"{args.output}/trainer",  # it must be local, and stays empty
    max_steps=args.steps,
    warmup_steps=args.steps // 10,
    lr_scheduler_type="cosine",
    per_device_train_batch_size=args.batch_size,
    max_grad_norm=0,  # as in the other scripts and the generated configs
    logging_steps=args.every,
    save_steps=args.every,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
data = [{"input_ids": tokens, "labels": tokens} for tokens in read_sequences(args)]
trainer = Trainer(model, training, train_dataset=data, callbacks=[StopEarly()])

plan = dg.Plan.from_file(dg.Catalog.of(model), args.recipe)
dg.prepare_trainer(trainer, plan, every=args.every, checkpoints=f"{args.output}/checkpoints")

trainer.train(resume_from_checkpoint=True)  # from the newest of those, or else from one that Trainer wrote
dg.save(plan, trainer.model_wrapped, args.output)
trainer.accelerator.print(f"step {trainer.state.global_step}: verified and saved on {training.world_size} ranks")
trainer.accelerator.end_training()
