"""The reference page, from the docstrings of the public names."""

import inspect
import re
import textwrap

import distgroups as dg

PREAMBLE = """\
from collections import OrderedDict

import torch
from torch import nn

import distgroups as dg

model = nn.Sequential(OrderedDict(embed=nn.Embedding(10, 4), norm=nn.LayerNorm(4), head=nn.Linear(4, 10)))
catalog = dg.Catalog.of(model)
plan = dg.Plan(catalog, dg.recipes.no_decay(), lr=1e-3, weight_decay=0.1)
optimizer = torch.optim.AdamW(plan.groups(model))
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
"""
INTRODUCTION = f"""\
Everything public is exported from `distgroups` or `distgroups.recipes`. Each example below starts from this:

```python
{PREAMBLE}```

A *collective* call must be made on every rank, and ends the same way on all. It works in a single process too.

- `layout=` says [how ranks rightly differ](experts-and-pipelines.md).
- `timeout=` is the seconds without progress after which the absent ranks are named. By default it is the process
  group's. After 30 seconds, one rank says on standard error whom the others are waiting for.
- Where a call takes a catalog, a plan will do.
"""
SECTIONS = {
    "Catalog": "Catalog Entry Parameter retie materialize",
    "Plan": "Plan where Selector Rule Recipe",
    "Recipes": " ".join(f"recipes.{name}" for name in dg.recipes.__all__),
    "Checking a job": "watch verify Report Finding Layout group_stats before_step",
    "Checkpoints": "Checkpoints save load gather update LoadResult digest",
    "Optimizers": "WholeTensorOptimizer",
    "Frameworks": "create_accelerator prepare prepare_trainer lightning_callback",
    "Configs": "accelerate_config deepspeed_config check_accelerate_config check_deepspeed_config",
    "Errors": " ".join(name for name in dg.__all__ if name.endswith(("Error", "Warning"))),
}
# The rest of a class is for distgroups itself, or is described under its attributes.
MEMBERS = {
    "Catalog": "of select ties stacks fingerprint diff bind to_json from_json",
    "Plan": "from_file groups options explain group_of sources fingerprint to_json",
    "Selector": "set scale exclude",
    "Report": "ok to_json",
    "Checkpoints": "resume save save_if_signalled spare wait steps path",
    "WholeTensorOptimizer": "step owners consolidate_state_dict state_dict load_state_dict",
}
_RECORDS = ("Catalog", "Entry", "Finding", "LoadResult", "Report", "Rule", "Selector")  # nobody calls these


def documented():
    """Each public name, followed by its members."""
    return [path for names in SECTIONS.values() for name in names.split() for path in _with_members(name)]


def resolve(path):
    found = dg
    for name in path.split("."):
        found = getattr(found, name)
    return found


def page():
    parts = ["# Reference", INTRODUCTION.strip()]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            for path in _with_members(name):
                parts.append(f"{'###' if path == name else '####'} `{path}`")
                parts += [*_signature(path), _markdown(inspect.getdoc(resolve(path)))]
    return "\n\n".join(parts) + "\n"


def _with_members(name):
    return [name, *(f"{name}.{member}" for member in MEMBERS.get(name, "").split())]


def _signature(path):
    """Without annotations, many of which are private aliases."""
    found = resolve(path)
    if path in _RECORDS or not callable(found) or (inspect.isclass(found) and issubclass(found, Exception)):
        return []
    given = inspect.signature(found).parameters.values()
    parameters = [one.replace(annotation=one.empty) for one in given if one.name != "self"]
    return [f"```py\n{textwrap.fill(f'{path}{inspect.Signature(parameters)}', 100, subsequent_indent='    ')}\n```"]


def _markdown(docstring):
    text, *sections = re.split(r"\n\n(Args|Attributes|Example):\n", docstring)
    parts = [text.replace("``", "`")]
    for heading, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented)
        if heading == "Example":
            parts.append(f"```{'pycon' if body.startswith('>>>') else 'py'}\n{body}\n```")
        else:
            parts.append(_table("Argument" if heading == "Args" else "Attribute", body))
    return "\n\n".join(parts)


def _table(heading, body):
    rows = [f"| {heading} | Meaning |", "|---|---|"]
    for item in re.split(r"\n(?=\S)", body):
        names, _, meaning = " ".join(item.replace("``", "`").split()).partition(": ")
        rows.append(f"| {', '.join(f'`{name}`' for name in names.split(', '))} | {meaning} |")
    return "\n".join(rows)
