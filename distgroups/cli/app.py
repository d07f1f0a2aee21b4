"""The commands and their arguments. Each imports its work when it runs, so that --help needs no torch."""

import json
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from distgroups.base.errors import ConfigError, DistgroupsError

app = typer.Typer(
    help="Optimizer groups, tied weights and checkpoints that survive FSDP and DeepSpeed.\n\n"
    "Exit status: 0 fine, 1 findings, 2 bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_USUAL_BACKENDS = "ddp,fsdp1,fsdp2,zero2,zero3"
_MODEL = "A transformers model id or folder, or package.module:function returning (model, make_batch, loss)."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)]
Recipe = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML or JSON recipe file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, with nothing folded.")]
Reports = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Write a report: .html, .md, or else JSON. Repeatable.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")]
Checkpoint = Annotated[str, typer.Argument(help="A folder, an index or a .safetensors file, as a path or a URL.")]


@app.command()
def rehearse(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help=f"{_MODEL} Default: a small built-in one.")
    ] = None,
    backend: Annotated[
        str, typer.Option(help="Any of ddp, fsdp1, fsdp2, hsdp and zero0 to zero3, with commas.")
    ] = _USUAL_BACKENDS,
    ranks: Annotated[int, typer.Option(min=2, max=64, help="Processes for each backend.")] = 2,
    recipe: Recipe = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shrink a transformers model.")] = False,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for each backend.")] = 600,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your accelerate or DeepSpeed config, in place of --backend.")
    ] = None,
    precision: Annotated[str | None, typer.Option(help="fp32 or bf16. Default: the config's, or fp32.")] = None,
) -> None:
    """Train under each backend, and compare with one process."""
    from distgroups.cli import rehearsing

    if config is not None and backend != _USUAL_BACKENDS:
        raise ConfigError("The config names its backend, so pass only one of --config and --backend.")
    raise typer.Exit(rehearsing.rehearse(model, backend, ranks, recipe, full, timeout, config, precision))


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command that starts the job.")],
    report: Reports = None,
    strict: Strict = False,
    steps: Annotated[int | None, typer.Option(min=1, help="End the job after this many optimizer steps.")] = None,
    every: Annotated[int, typer.Option(min=1, help="Steps between looks, after the first ten.")] = 100,
    stop: Annotated[bool, typer.Option("--stop", help="End the job at the first error.")] = False,
    ignore: Annotated[list[str] | None, typer.Option(metavar="CODE", help="Leave a code out. Repeatable.")] = None,
) -> None:
    """Run a training job unchanged, and name its silent faults."""
    from distgroups.watching.command import run_watched
    from distgroups.watching.settings import Settings

    settings = Settings(every=every, steps=steps, stop=stop, ignore=tuple(ignore or ()))
    raise typer.Exit(run_watched(command, settings, report or (), strict))


@app.command(context_settings={"allow_interspersed_args": False})
def compare(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command that starts the job.")],
    against: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Compare with this command, in place of one process.")
    ] = None,
    resumed: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="Check that this command goes on from the job's checkpoint. Give both a new output folder.",
        ),
    ] = None,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Only run the job, and keep its record.")] = None,
    against_record: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with a kept record.")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Optimizer steps to run. Default: 3, or as many as the record has.")
    ] = None,
    report: Reports = None,
    strict: Strict = False,
    ignore: Annotated[list[str] | None, typer.Option(metavar="CODE", help="Leave a code out. Repeatable.")] = None,
) -> None:
    """Check that a training job computes what one process would."""
    from distgroups.comparing.command import Request, run_comparison

    ignored = frozenset(ignore or ())
    request = Request(command, against, resumed, record, against_record, steps, report or (), ignored, strict)
    raise typer.Exit(run_comparison(request))


@app.command()
def explain(
    code: Annotated[str | None, typer.Argument(help="Such as lr-zero. Without one, all are listed.")] = None,
) -> None:
    """Print the cause and the remedy of a finding."""
    from distgroups.cli import explaining

    explaining.explain(code)


@app.command()
def schema() -> None:
    """Print the JSON Schema of recipe files, for editors."""
    from distgroups.planning.json_schema import recipe_schema

    print(json.dumps(recipe_schema(), indent=2))


@app.command()
def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's roles, ties, sizes and fingerprint."""
    from distgroups.cli import models

    models.inspect(model, as_json)


@app.command()
def plan(
    model: Model,
    recipe: Recipe = None,
    explain: Annotated[
        str | None, typer.Option(metavar="NAME", help="Say which rule gave this parameter each value.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the groups that a recipe gives a model."""
    from distgroups.cli import models

    models.plan(model, recipe, explain, as_json)


@app.command()
def config(
    model: Model,
    backend: Annotated[str, typer.Option(help="One of ddp, fsdp1, fsdp2, hsdp and zero0 to zero3.")],
    ranks: Annotated[int, typer.Option(min=1, help="Processes on all nodes together.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    nodes: Annotated[int, typer.Option(min=1)] = 1,
    recipe: Recipe = None,
    precision: Annotated[str, typer.Option(help="fp32, bf16 or fp16.")] = "fp32",
    micro_batch_size: Annotated[int, typer.Option(min=1, help="ZeRO only.")] = 1,
    accumulation: Annotated[int, typer.Option(min=1, help="Gradient accumulation steps. ZeRO only.")] = 1,
    clip: Annotated[float, typer.Option(min=0, help="The gradient norm to clip at. ZeRO only.")] = 0,
    fp32_gradients: Annotated[
        bool, typer.Option("--fp32-gradients", help="Reduce and accumulate gradients in fp32. ZeRO only.")
    ] = False,
    offload_optimizer: Annotated[
        bool, typer.Option("--offload-optimizer", help="Keep the optimizer in host memory. ZeRO only.")
    ] = False,
    rank0_loading: Annotated[bool, typer.Option(help="Under FSDP, take the weights from rank 0.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")] = False,
) -> None:
    """Write launch configs, and estimate the memory on each rank."""
    from distgroups.cli import configs

    zero = configs.ZeroSettings(micro_batch_size, accumulation, clip, fp32_gradients, offload_optimizer)
    configs.write(model, recipe, backend, ranks, nodes, precision, zero, rank0_loading, output, overwrite)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="An accelerate or a DeepSpeed config.")],
    model: Annotated[str | None, typer.Option(help="Also check the config against this model and plan.")] = None,
    recipe: Recipe = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="The data-parallel size, to check batch sizes.")] = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="It is for Trainer.")] = False,
    bare: Annotated[bool, typer.Option("--bare", help="It goes straight to deepspeed.initialize.")] = False,
    as_json: Json = False,
) -> None:
    """Find what accelerate or DeepSpeed would refuse or silently ignore in a config."""
    from distgroups.cli import configs

    raise typer.Exit(configs.check(file, model, recipe, ranks, trainer, bare, as_json))


@app.command()
def digest(
    checkpoint: Checkpoint,
    version: Annotated[int, typer.Option(min=1, max=2, help="Pass 1 to compare with stored digests of version 1.")] = 2,
    as_json: Json = False,
) -> None:
    """Print each tensor's digest, and check those that were saved."""
    from distgroups.cli import checkpoints

    raise typer.Exit(checkpoints.digest(checkpoint, version, as_json))


@app.command()
def diff(
    first: Checkpoint,
    second: Checkpoint,
    tolerance: Annotated[
        float | None, typer.Option(help="Pass a tensor whose change is at most this share of its norm, such as 1e-3.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints' names, shapes, ties and values."""
    from distgroups.cli import checkpoints

    raise typer.Exit(checkpoints.diff(first, second, tolerance, as_json))


@app.command()
def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SRC",
            help="A folder of DeepSpeed, torch.distributed.checkpoint, accelerate, Trainer or distgroups.Checkpoints, "
            "or a file of torch.save.",
        ),
    ],
    destination: Annotated[str, typer.Argument(metavar="DST", help="A new folder, as a path or a URL.")],
    model: Annotated[str | None, typer.Option(help=f"Only where the optimizer has no names. {_MODEL}")] = None,
    key: Annotated[str | None, typer.Option(help="Which model to take, if the source has several.")] = None,
    optimizer: Annotated[bool, typer.Option(help="Convert the optimizer's state too.")] = True,
    optimizer_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="An optimizer or a scheduler of that model. Repeat it for several."),
    ] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERNS",
            help="The members of a group that has no names, in order, such as 'head.*,body.*'. Repeat it for each.",
        ),
    ] = None,
    optimizer_class: Annotated[
        str | None, typer.Option(metavar="NAME", help="The optimizer's class, if its state does not show it.")
    ] = None,
    scheduler_steps: Annotated[
        int | None, typer.Option(min=0, help="The step to resume the scheduler at, in place of its own count.")
    ] = None,
    max_file_bytes: Annotated[int, typer.Option(min=1, help="The size at which a new file begins.")] = 5_000_000_000,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint of distgroups in DST.")] = False,
    as_json: Json = False,
) -> None:
    """Turn another tool's checkpoint into one that loads on any backend."""
    from distgroups.cli import converting

    request = converting.Request(
        key=key,
        with_optimizer=optimizer,
        optimizer_keys=optimizer_key or (),
        groups=group or (),
        optimizer_class=optimizer_class,
        scheduler_steps=scheduler_steps,
    )
    converting.convert(source, destination, model, request, max_file_bytes, overwrite, as_json)


def _show_warning(message: Any, *rest: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, so that launched ranks are ended
    try:
        app(prog_name="distgroups")
    except DistgroupsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
