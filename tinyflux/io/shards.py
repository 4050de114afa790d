"""Sharded checkpoints: a JSON index whose "weight_map" names the file that holds each key."""

from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from tinyflux.io import text
from tinyflux.io.flat import Entries
from tinyflux.io.limits import CheckpointError
from tinyflux.io.mapped import MappedFile


def read(index: MappedFile, read_shard: Callable[[Path], Entries]) -> Entries:
    names = text.read_object(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(
            'it is JSON, but not a shard index, whose "weight_map" maps keys to file names. '
            f"It begins {text.opening(index)[:80]!r}."
        )
    paths = {name: _locate(name, index.path.parent) for name in dict.fromkeys(names.values())}
    shards = {name: read_shard(path) for name, path in paths.items()}
    for key, name in names.items():
        if key not in shards[name]:
            raise CheckpointError(f"the index puts {key!r} in {name}, which does not have it.")
    return {key: shards[name][key] for key, name in names.items()}


def _locate(name: str, folder: Path) -> Path:
    # Only the name is judged: Hugging Face's cache is made of links that lead out of the folder.
    relative = PureWindowsPath(name)  # It knows both separators, and drives.
    if relative.anchor or ".." in relative.parts:
        raise CheckpointError(f"the index names the shard {name!r}, which is outside its folder.")
    if not (path := folder.joinpath(*relative.parts)).is_file():
        raise CheckpointError(f"the index names the shard {name!r}, which is missing from {folder}.")
    return path
