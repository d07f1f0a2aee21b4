"""A checkpoint's folder: what is in it, and how one save replaces another in a single step.

The entry file (`model.safetensors`, or else the index) names a save. All else of that save is in
`distgroups-<id>/`, or has a name that no other file has, so replacing the entry switches everything at once.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from distgroups._errors import CheckpointError, warn
from distgroups._text import name_ranks

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MANIFEST = "manifest.json"
_ID = re.compile(r"[0-9a-f]{12}")


def entry_file(folder: Path) -> Path | None:
    """In the order in which `from_pretrained` looks."""
    return next((folder / name for name in (WEIGHTS, INDEX) if (folder / name).is_file()), None)


def own_folder(folder: Path, save_id: str) -> Path:
    return folder / f"distgroups-{save_id}"


def staged(folder: Path, save_id: str, name: str) -> Path:
    """Where a file waits for the commit, under a name that no loader picks up."""
    return own_folder(folder, save_id) / f"{name}.partial"


def id_in(metadata: Any) -> str | None:
    found = metadata.get("distgroups") if isinstance(metadata, dict) else None
    return found if isinstance(found, str) and _ID.fullmatch(found) else None


def _writer_of(path: Path) -> str | None:
    """The save that wrote a weights file or an index, if one did."""
    with contextlib.suppress(FileNotFoundError, SafetensorError, ValueError, AttributeError):
        if path.suffix == ".json":
            return id_in(json.loads(path.read_bytes()).get("metadata"))
        with safe_open(path, "pt") as file:
            return id_in(file.metadata())
    return None


def read_manifest(folder: Path, save_id: str) -> dict[str, Any]:
    path = own_folder(folder, save_id) / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{path} is missing or damaged ({error}). Copy the whole checkpoint again. To load the weights "
            "without their digests, pass the .safetensors files in place of the folder."
        ) from error
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade distgroups."
        )
    return manifest


def _saves(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each save that has left a folder here. One that was killed early has no readable manifest yet."""
    for path in sorted(folder.glob("distgroups-*")):
        if path.is_dir() and _ID.fullmatch(save_id := path.name.removeprefix("distgroups-")):
            try:
                yield save_id, json.loads((path / MANIFEST).read_bytes())
            except (FileNotFoundError, ValueError):
                yield save_id, {}


def _sha(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def begin(folder: Path, manifest: dict[str, Any], weight_files: int, configs: Mapping[str, str]) -> dict[str, Any]:
    """Claim an id and file names. The manifest is written first, so it lists whatever a crash leaves behind."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = dict(_saves(folder))
    for path in (folder / WEIGHTS, folder / INDEX):
        if os.path.lexists(path) and (writer := _writer_of(path)) not in earlier:
            raise CheckpointError(
                f"{path} is not part of a distgroups checkpoint, so it will not be replaced. Move it, or save to "
                "another folder."
            )
        if path == entry_file(folder):
            read_manifest(folder, writer or "")  # a newer release's save may own files that this one cannot know
    for old in earlier.values():
        if old.get("subgroup") and manifest["subgroup"] and set(old["subgroup"]).isdisjoint(manifest["subgroup"]):
            raise CheckpointError(
                f"{name_ranks(old['subgroup'])} saved to {folder}. Give each pipeline stage its own folder."
            )
    ours = {}
    for name, text in configs.items():
        known = [_sha(text.encode()), *(old.get("configs", {}).get(name) for old in earlier.values())]
        if (folder / name).exists() and _sha((folder / name).read_bytes()) not in known:
            warn(f"{folder / name} was not written by distgroups, and is left as it is.")
        else:
            ours[name] = _sha(text.encode())
    sweep(folder)

    save_id = secrets.token_hex(6)
    names = [f"model-{at + 1:05d}-of-{weight_files:05d}.safetensors" for at in range(weight_files)]
    if any(os.path.lexists(folder / name) for name in names):
        names = [name.replace(".safetensors", f"-{save_id}.safetensors") for name in names]
    claimed = {"id": save_id, "files": [WEIGHTS] if weight_files == 1 else names, "configs": ours}
    own_folder(folder, save_id).mkdir()
    _write(own_folder(folder, save_id) / MANIFEST, json.dumps({"version": FORMAT_VERSION, **claimed, **manifest}))
    for name in ours:
        _write(staged(folder, save_id, name), configs[name])
    return claimed


def commit(folder: Path, claimed: Mapping[str, Any], index: Mapping[str, Any]) -> None:
    save_id, files = claimed["id"], claimed["files"]
    entry = WEIGHTS if files == [WEIGHTS] else INDEX
    if entry == INDEX:
        _write(staged(folder, save_id, INDEX), json.dumps(index, indent=2))
    replaced = [name for name in claimed["configs"] if (folder / name).exists()]
    for name in [*files, *claimed["configs"]]:
        if name != entry and name not in replaced:
            os.replace(staged(folder, save_id, name), folder / name)
    _sync(own_folder(folder, save_id))
    _sync(folder)
    os.replace(staged(folder, save_id, entry), folder / entry)
    if entry == INDEX:
        (folder / WEIGHTS).unlink(missing_ok=True)  # it outranks the index, so this is the switch
    for name in replaced:
        os.replace(staged(folder, save_id, name), folder / name)
    _sync(folder)
    sweep(folder)


def sweep(folder: Path) -> None:
    """Remove the files of every save but the current one, and no others."""
    entry = entry_file(folder)
    current = entry and _writer_of(entry)
    if entry and not current:
        return
    saves = dict(_saves(folder))
    claimed = saves.get(current or "", {}).get("configs", {})
    for save_id, manifest in saves.items():
        if save_id == current or manifest.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            continue
        own, outside = own_folder(folder, save_id), [*manifest.get("files", ()), INDEX]
        doomed = [folder / name for name in outside if _writer_of(folder / name) == save_id]
        doomed += [staged(folder, save_id, name) for name in [*outside, *manifest.get("configs", ())]]
        for name, sha in manifest.get("configs", {}).items():
            if name not in claimed and (folder / name).is_file() and _sha((folder / name).read_bytes()) == sha:
                doomed.append(folder / name)
        doomed += [own / name for name in manifest.get("optimizer_files", ())]
        with contextlib.suppress(OSError):  # the folder stays if someone has put a file into it
            for path in [*doomed, own / MANIFEST]:
                if path.parent in (folder, own):
                    path.unlink(missing_ok=True)
            own.rmdir()


def _write(path: Path, text: str) -> None:
    with open(path, "xb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
