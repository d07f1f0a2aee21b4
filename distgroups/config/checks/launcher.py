"""The keys and values of an accelerate config, and how it fits its DeepSpeed file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from distgroups.backends.libraries import accelerate_internals
from distgroups.base.report import Finding, Severity
from distgroups.base.text import suggest
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.checks.sections import ZERO, Config, section
from distgroups.config.launch_file import DEEPSPEED_FILE_KEY, LaunchFile, option_name

_SECTIONS = ("fsdp_config", "deepspeed_config", "parallelism_config", "dynamo_config", "fp8_config")
_SECTION_OF_TYPE = {"FSDP": "fsdp_config", "DEEPSPEED": "deepspeed_config"}
# What accelerate refuses beside a DeepSpeed file, and the key that says the same there.
_BELONG_IN_DEEPSPEED_FILE = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero_stage": f"{ZERO}.stage",
    "offload_optimizer_device": f"{ZERO}.offload_optimizer.device",
    "offload_param_device": f"{ZERO}.offload_param.device",
    "offload_optimizer_nvme_path": f"{ZERO}.offload_optimizer.nvme_path",
    "offload_param_nvme_path": f"{ZERO}.offload_param.nvme_path",
    "zero3_save_16bit_model": f"{ZERO}.stage3_gather_16bit_weights_on_model_save",
}


def check_keys(launch: LaunchFile) -> Iterator[Finding]:
    top_level_keys = accelerate_internals.top_level_keys()
    options = accelerate_internals.launcher_defaults()
    for key in launch.settings:
        if key not in top_level_keys:
            hint = " It belongs inside a section." if key in options else suggest(key, top_level_keys, cutoff=0.8)
            text = f"is not a key that the installed accelerate accepts.{hint}"
            yield ConfigCode.UNKNOWN_KEY.finding("error", [key], text)
    for name in _SECTIONS:
        if not isinstance(launch.settings.get(name) or {}, Mapping):
            yield ConfigCode.REJECTED.finding("error", [name], "must hold keys, indented beneath it.")
        for key in section(launch.settings, name):
            option = option_name(name, key)
            if option not in options:
                # Many working files keep a key of an older release, which is less like today's than a typo is.
                is_typo = bool(suggest(option, options.keys() - launch.options(name).keys(), cutoff=0.92))
                text = f"is not a key that accelerate reads, so it is ignored.{suggest(option, options, cutoff=0.8)}"
                yield ConfigCode.UNKNOWN_KEY.finding("error" if is_typo else "warning", [f"{name}.{key}"], text)


def check_choices(launch: LaunchFile) -> Iterator[Finding]:
    given = {"distributed_type": launch.distributed_type, "mixed_precision": launch.settings.get("mixed_precision")}
    if isinstance(given["mixed_precision"], str):
        given["mixed_precision"] = given["mixed_precision"].lower()
    if launch.distributed_type == "FSDP":
        words = launch.options("fsdp_config").items()
        given.update({key: word.upper() for key, word in words if isinstance(word, str) and not word.isdigit()})
    for key, choices in accelerate_internals.choices().items():
        if key == "distributed_type" and key not in launch.settings:
            yield ConfigCode.VALUE.finding("error", [key], "is not set, and accelerate needs it.")
        elif key == "mixed_precision" and given[key] is False:
            yield ConfigCode.VALUE.finding("error", [key], "is read as false, which accelerate fails on. Write 'no'.")
        elif given.get(key) is not None and given[key] not in choices:
            yield ConfigCode.VALUE.finding("error", [key], f"is {given[key]!r:.40}, not one of {', '.join(choices)}.")


def check_processes(launch: LaunchFile, if_fewer_start: Severity) -> Iterator[Finding]:
    counts = {key: launch.settings.get(key, 1) for key in ("num_processes", "num_machines")}
    not_counts = [key for key, count in counts.items() if type(count) is not int or count == 0 or count < -1]
    if not_counts:
        yield ConfigCode.VALUE.finding("error", not_counts, "must be a whole number from 1.")
        return
    processes = counts["num_processes"]
    machines = counts["num_machines"]
    starts_one = launch.distributed_type in ("NO", "MULTI_CPU") and not launch.settings.get("mpirun_config")
    if processes > 1 and processes % machines:
        text = f"is {processes} on all machines together, which {machines} machines cannot share evenly."
        yield ConfigCode.CONFLICT.finding(if_fewer_start, ["num_processes"], text)
    elif starts_one and processes > machines:
        text = f"is {launch.distributed_type}, which starts one process, not {processes}. MULTI_GPU runs on CPU too."
        yield ConfigCode.CONFLICT.finding(if_fewer_start, ["distributed_type"], text)


def check_idle_sections(launch: LaunchFile) -> Iterator[Finding]:
    for distributed_type, name in _SECTION_OF_TYPE.items():
        if launch.settings.get(name) and launch.distributed_type != distributed_type:
            text = f"does nothing, since distributed_type is not {distributed_type}."
            yield ConfigCode.NO_EFFECT.finding("warning", [name], text)


def check_deepspeed_file(launch: LaunchFile) -> Iterator[Finding]:
    named = launch.named_deepspeed_file
    if named is None:
        return
    found = launch.find_deepspeed_file()
    keys = [f"deepspeed_config.{DEEPSPEED_FILE_KEY}"]
    if found is None:
        text = f"names {named}, which is not a file. accelerate looks from the folder where you launch."
        yield ConfigCode.FILE.finding("error", keys, text)
    elif found != named:
        text = f"names {named}, which accelerate will not find from this folder. {found} was checked in its place."
        yield ConfigCode.FILE.finding("warning", keys, text)
    for key, counterpart in _BELONG_IN_DEEPSPEED_FILE.items():
        if key in launch.options("deepspeed_config"):
            text = f"is refused beside a DeepSpeed file. Remove it, and set {counterpart} there."
            yield ConfigCode.CONFLICT.finding("error", [f"deepspeed_config.{key}"], text)
    if launch.settings.get("mixed_precision") is not None:
        text = "is refused beside a DeepSpeed file. Remove it, and set bf16.enabled or fp16.enabled there."
        yield ConfigCode.CONFLICT.finding("error", ["mixed_precision"], text)


def check_against_deepspeed(launch: LaunchFile, deepspeed: Config) -> Iterator[Finding]:
    if ZERO not in deepspeed:
        yield ConfigCode.REJECTED.finding("error", [ZERO], "is not in the DeepSpeed file, and accelerate needs it.")
    elif launch.options("deepspeed_config").get("zero3_init_flag") and section(deepspeed, ZERO).get("stage") != 3:
        yield ConfigCode.NO_EFFECT.finding("warning", ["deepspeed_config.zero3_init_flag"], "works only at stage 3.")
