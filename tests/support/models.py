"""A tied model whose sizes shard unevenly, its data, and a reference that owes nothing to distgroups."""

import torch
from torch import nn
from torch.nn import functional

import distgroups as dg

VOCABULARY, WIDTH, HIDDEN, BATCH = 37, 10, 22, 24


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(functional.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))  # leaves all ranks but one an empty shard
        self.norm, self.mlp = nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        return x + self.gain * self.mlp(self.norm(x))


class Tiny(nn.Module):
    def __init__(self, layers=2, tied=True):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("temperature", torch.tensor(0.5))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)) * self.temperature
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def tiny(seed=0, **kwargs):
    torch.manual_seed(seed)
    return Tiny(**kwargs)


def frozen():
    model = tiny()
    model.blocks[0].requires_grad_(False)
    return model


def lora(**kwargs):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(tiny(**kwargs), LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False))


def llama(seed=0, **kwargs):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": VOCABULARY, "tie_word_embeddings": True, **sizes, **kwargs}))


def batch(step):
    return torch.randint(VOCABULARY, (BATCH, 7), generator=torch.Generator().manual_seed(step))


def plan_of(model, *rules, **defaults):
    """Three groups: the embedding or the B adapters, what is not decayed, and the rest."""
    catalog = dg.Catalog.of(model)
    special = "adapter.b" if catalog.select(dg.where(role="adapter")) else "embedding"
    rules = (dg.recipes.no_decay(), dg.where(role=special).scale(lr=0.5), *rules)
    if special == "adapter.b":
        rules += (dg.where("*.up.*", role="adapter.a").set(weight_decay=0.0),)
    return dg.Plan(catalog, *rules, **{"lr": 1e-2, "weight_decay": 0.1, **defaults})


def groups_by_hand(model):
    """What `plan_of` should come to."""
    slow, undecayed, rest = [], [], []
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        if name.endswith(("embed.weight", "embed_tokens.weight")) or "lora_B" in name:
            slow.append(param)
        elif "norm" in name or name.endswith(("bias", "gain")) or "up.lora_A" in name:
            undecayed.append(param)
        else:
            rest.append(param)
    assert slow
    assert undecayed
    assert rest
    return [
        {"params": slow, "lr": 5e-3, "weight_decay": 0.1},
        {"params": undecayed, "lr": 1e-2, "weight_decay": 0.0},
        {"params": rest, "lr": 1e-2, "weight_decay": 0.1},
    ]


def adamw(groups):
    # Adam divides by the gradient's size, so a smaller eps would turn rounding in a tiny gradient into a step.
    return torch.optim.AdamW(groups, eps=1e-5)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 2, 0.8**step))


def reference(make=tiny, steps=5, scheduled=False, groups=groups_by_hand, optimizer=adamw):
    """The weights after training in one process."""
    model = make()
    optimizer = optimizer(groups(model))
    scheduler = schedule(optimizer) if scheduled else None
    for step in range(steps):
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return {name: param.detach() for name, param in model.named_parameters()}


def distance(first, second):
    assert first.keys() == second.keys()
    return float(torch.stack([(first[name].float() - second[name].float()).abs().max() for name in first]).max())
