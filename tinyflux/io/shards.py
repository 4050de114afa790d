"""Sharded checkpoints: a JSON index whose "weight_map" names the file that holds each key."""

import unicodedata
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from tinyflux.io import text
from tinyflux.io.flat import Entries
from tinyflux.io.limits import CheckpointError
from tinyflux.io.mapped import MappedFile


def weight_map(index: MappedFile) -> dict[str, str]:
    """Each key's shard, as a path inside the index's folder."""
    names = text.read_object(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(
            'it is JSON, but not a shard index, whose "weight_map" maps keys to file names. '
            f"It begins {text.opening(index)[:80]!r}."
        )
    # Only names are judged: Hugging Face's cache is made of links that lead out of the folder.
    paths = {name: PureWindowsPath(name) for name in set(names.values())}  # Either separator
    for name, path in paths.items():
        if path.anchor or ".." in path.parts:
            raise CheckpointError(f"the index names the shard {name!r}, outside its folder.")
    return {key: paths[name].as_posix() for key, name in names.items()}


def read(index: MappedFile, read_shard: Callable[[Path], Entries]) -> Entries:
    names, folder = weight_map(index), index.path.parent
    shards = {}
    for name in dict.fromkeys(names.values()):
        # Copying to or from macOS can change how a name's accents are encoded.
        spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        if (path := next(filter(Path.is_file, map(folder.joinpath, spellings)), None)) is None:
            raise CheckpointError(f"the index names the shard {name!r}, which is missing.")
        shards[name] = read_shard(path)
    for key, name in names.items():
        if key not in shards[name]:
            raise CheckpointError(f"the index puts {key!r} in {name}, which does not have it.")
    return {key: shards[name][key] for key, name in names.items()}
