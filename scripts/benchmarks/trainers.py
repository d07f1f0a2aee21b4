"""What stock trainers compute on two ranks with accumulation 2, against one process. It renews docs/compare.md's table.

Each architecture's result is checked a second way, without `compare`: against autograd on all of the step's rows.
"""

import importlib
import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.nn import functional

from distgroups.rehearsal.shrinking import shrink
from tests.comparing import harness
from tests.support import models, trainers

PAGE = Path("docs/compare.md")
TABLE = re.compile(r"(<!-- scripts/benchmark trainers -->\n\n)(\|.*\n)*")
ROWS = [row + 3 for row in harness.UNEVEN[:8]]  # one step, clear of the special tokens
CAUSAL = (
    "llama gpt2 qwen2 qwen3 gemma gemma2 gemma3_text mistral phi phi3 opt bloom gpt_neox gptj falcon mamba olmo olmo2 "
    "granite starcoder2 stablelm cohere smollm3 gpt_bigcode"
)
ROUTED = "mixtral qwen2_moe qwen3_moe olmoe gpt_oss granitemoe"
MASKED = "bert roberta xlm-roberta distilbert deberta-v2 electra albert modernbert"
SEQ2SEQ = "t5 mt5 umt5 bart mbart marian pegasus m2m_100"
AUTO_CLASSES = {
    **dict.fromkeys([*CAUSAL.split(), *ROUTED.split()], "AutoModelForCausalLM"),
    **dict.fromkeys(MASKED.split(), "AutoModelForMaskedLM"),
    **dict.fromkeys(SEQ2SEQ.split(), "AutoModelForSeq2SeqLM"),
}
TRL_MODULES = {
    **dict.fromkeys(["SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO", "Distillation"], "trl"),
    "OnlineDPO": "trl.experimental.online_dpo",
    "GKD": "trl.experimental.gkd",
}


def build(name):
    settings = shrink(transformers.AutoConfig.for_model(name).to_dict())
    if name in ROUTED.split():
        settings["output_router_logits"] = True
    if name in SEQ2SEQ.split():
        settings |= {"decoder_start_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[name].from_dict(settings)
    return getattr(transformers, AUTO_CLASSES[name]).from_config(config, dtype=torch.float32)


def collate(rows):
    batch = harness.pad(rows)
    return {**batch, "attention_mask": batch["labels"].ne(harness.PADDING).long()}


def summed_loss(outputs, labels, num_items_in_batch):
    total = functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total / num_items_in_batch


class ByAutograd(transformers.TrainerCallback):
    """Writes the factor that best fits Trainer's gradient to autograd's, and the largest distance of any tensor."""

    def __init__(self, model, path):
        self.params = [param for param in model.parameters() if param.requires_grad]
        self.expected = torch.autograd.grad(model.train()(**collate(ROWS)).loss, self.params, allow_unused=True)
        self.path = path

    def on_pre_optimizer_step(self, *args, **kwargs):
        pairs = [(param.grad, one) for param, one in zip(self.params, self.expected, strict=True) if one is not None]
        square = sum(expected.square().sum() for _, expected in pairs)
        factor = sum((found * expected).sum() for found, expected in pairs) / square
        distance = max((found - expected).norm() / (expected.norm() + 1e-3 * square**0.5) for found, expected in pairs)
        if dist.get_rank() == 1:
            self.path.write_text(json.dumps([float(factor), float(distance)]))


def arguments(folder, cls=transformers.TrainingArguments, **changed):
    settings = {"per_device_train_batch_size": 2, "save_strategy": "no", "bf16": False}
    return trainers.arguments("ddp", folder, cls, accumulation=2, **settings | changed)


def stock_trainer(folder, name, is_mended):
    model = build(name)
    trainer = transformers.Trainer(
        model,
        arguments(folder, remove_unused_columns=False),
        data_collator=collate,
        train_dataset=ROWS,
        callbacks=[ByAutograd(model, folder / "by-autograd.json")],
        compute_loss_func=summed_loss if is_mended else None,
    )
    trainer.train()


def by_sum(completions, **others):
    return [float(sum(map(int, re.findall(r"\d+", completion)))) for completion in completions]


def with_trl(folder, name):
    import datasets
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(one): one for one in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    texts = [" " + " ".join(map(str, row.tolist())) + " " for row in harness.UNEVEN]
    prompts, answers = {"prompt": texts[:16]}, {"chosen": texts[16:32], "rejected": texts[32:48]}
    turns = zip(texts[:16], texts[16:32], strict=True)
    chats = [[{"role": "user", "content": one}, {"role": "assistant", "content": other}] for one, other in turns]
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    other = models.llama(seed=1, vocab_size=64)
    rewarded, sampled = {"reward_funcs": by_sum}, {"num_generations": 2, "max_completion_length": 6}
    # The dataset's columns, the trainer's arguments, and the config's.
    columns, others, options = {
        "SFT": ({"text": texts[:16]}, {}, {}),
        "DPO": (prompts | answers, {"ref_model": other}, {}),
        "Reward": (answers, {}, {}),
        "KTO": (prompts | {"completion": texts[16:32], "label": [True, False] * 8}, {"ref_model": other}, {}),
        "GRPO": (prompts, rewarded, sampled),
        "RLOO": (prompts, rewarded, sampled | {"beta": 0.0}),
        "Distillation": (prompts, {"teacher_model": other}, {"max_completion_length": 6}),
        "OnlineDPO": (prompts, rewarded | {"ref_model": other}, {"max_new_tokens": 6}),
        "GKD": ({"messages": chats}, {"teacher_model": other}, {"max_new_tokens": 6, "lmbda": 1.0}),
    }[name]
    model = models.llama(vocab_size=64)
    if name == "Reward":
        model.config.update({"num_labels": 1, "pad_token_id": 0})
        model = transformers.LlamaForSequenceClassification(model.config)
    module = importlib.import_module(TRL_MODULES[name])
    trainer = getattr(module, f"{name}Trainer")(
        model,
        args=arguments(folder, getattr(module, f"{name}Config"), **options),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
        **others,
    )
    trainer.train()


def deepspeed_in_fp16(stage):
    harness.Run(f"zero{stage}", config={"fp16": {"enabled": True, "initial_scale_power": 8}}).train()


def outcome(script, *args):
    verdict = harness.compared(script, *args, steps=1, env={"HF_HUB_OFFLINE": "1", "CI": "1"})
    codes = harness.codes_of(verdict)
    print(*(str(arg) for arg in args if not isinstance(arg, Path)), *str(verdict).splitlines()[:2], sep=" | ")
    return ", ".join(f"`{code}`" for code in codes) or "the same"


def architecture_rows(script, names):
    """Architectures with one outcome share a row."""
    groups = defaultdict(dict)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            found = outcome(script, Path(folder), name, False)
            factor, distance = json.loads(Path(folder, "by-autograd.json").read_text())
        print(f"  by autograd: a factor of {factor:.4f}, and {distance:.1e} off in the worst tensor", flush=True)
        groups[found, name in ROUTED.split()][name] = factor, distance
    for (found, _), measured in groups.items():
        factors, distances = zip(*measured.values(), strict=True)
        check = f"{min(factors):.2f} to {max(factors):.2f} times; a tensor up to {max(distances):.0e} off"
        yield f"| Trainer: {', '.join(measured)} | {found} | {check} |\n"


if __name__ == "__main__":
    from scripts.benchmarks import trainers as this  # the ranks find the functions under this name

    rows = ["| Program | Against one process | The gradient, against autograd's |\n", "|---|---|---|\n"]
    rows += architecture_rows(this.stock_trainer, sys.argv[1:] or AUTO_CLASSES)
    with tempfile.TemporaryDirectory() as scratch:
        found = outcome(this.stock_trainer, Path(scratch), "bert", True)
        rows.append(f"| Trainer: bert, with the `compute_loss_func` below | {found} | |\n")
        for kind in TRL_MODULES:
            rows.append(f"| TRL's `{kind}Trainer`: llama | {outcome(this.with_trl, Path(scratch), kind)} | |\n")
    for zero in (0, 2):
        rows.append(f"| DeepSpeed's stage {zero} in fp16 | {outcome(this.deepspeed_in_fp16, zero)} | |\n")
    print(*rows, sep="")
    if not sys.argv[1:]:
        PAGE.write_text(TABLE.sub(lambda match: match[1] + "".join(rows), PAGE.read_text()))
