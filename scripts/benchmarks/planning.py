"""Catalog, plan and groups, beside the names that Trainer computes for its two groups."""

from transformers import Trainer

import distgroups as dg
from scripts.benchmarks.measuring import llama_405b, race


def plan_and_group(model):
    rules = dg.recipes.no_decay(), dg.where(role="embedding").scale(lr=0.1)
    return dg.Plan(dg.Catalog.of(model), *rules, lr=3e-4, weight_decay=0.1).groups(model)


if __name__ == "__main__":
    model = llama_405b()
    times = race(
        {"ours": lambda: plan_and_group(model), "Trainer": lambda: Trainer.get_decay_parameter_names(None, model)}, 21
    )
    print(
        f"126 layers: {times['ours'] * 1e3:.1f} ms, Trainer {times['Trainer'] * 1e3:.1f} ms: "
        f"{times['ours'] / times['Trainer']:.2f}x"
    )
    for layers in (111, 1111, 11111):
        model = llama_405b(layers)
        tensors, taken = 9 * layers + 3, race({"ours": lambda model=model: plan_and_group(model)}, 5)["ours"]
        print(f"{tensors} tensors: {taken:.3f} s, {taken / tensors * 1e6:.1f} us each")
