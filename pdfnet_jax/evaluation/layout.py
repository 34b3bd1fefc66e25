"""Inference of method and data set names from the paths of map and mask directories."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from os.path import normpath
from pathlib import Path
from typing import NamedTuple

from pdfnet_jax.errors import InputError

logger = logging.getLogger(__name__)

_GENERIC_NAME_PATTERN = re.compile(
    r"(?i)(test|testing|train|val|validation|data|set|masks?|labels?|lables|gts?|ground|truth"
    r"|annotations?|[-_ ])+"
)
_SEED_PATTERN = re.compile(r"(?i)[-_./ ]?seed[-_= ]?\d+")


class NamedPath(NamedTuple):
    """A path with an explicit name, which is empty if the name is to be inferred."""

    name: str
    path: Path

    @classmethod
    def from_string(cls, text: str) -> "NamedPath":
        """Parse `PATH` or `NAME=PATH`. An existing path that contains "=" is not split."""
        name, _, path = text.partition("=")
        if name and path and not Path(text).exists():
            return cls(name, Path(path).expanduser())
        return cls("", Path(text))


def split_model_name(text: str) -> tuple[str, str]:
    """Split `[NAME=]MODEL` as `NamedPath` does, but keep a URL such as hf://OWNER/NAME intact."""
    name, path = NamedPath.from_string(text)
    model = text.removeprefix(f"{name}=") if name else text
    return name, model if "://" in model else str(path)


class _MapLocation(NamedTuple):
    """One method's maps for one data set. The last part of `method_path` names the method."""

    method_path: Path
    dataset_name: str
    directory: Path


def infer_dataset_names(masks: Sequence[NamedPath]) -> dict[str, Path]:
    """Return the mask directories by data set name.

    `ORSSD/test-labels` is named ORSSD. If such names collide, as for two splits of one data set,
    the directory names are used.
    """
    for infer_name in (find_specific_part, _get_directory_name):
        directories = {name or infer_name(path): path for name, path in masks}
        if len(directories) == len(masks):
            return directories
    raise InputError("invalid `masks`: two data sets have the same name; name each as NAME=DIR")


def find_map_directories(
    maps: Sequence[NamedPath], mask_names: Mapping[str, Collection[str]]
) -> dict[str, dict[str, Path]]:
    """Return the map directories by method, then by data set. A method may lack a data set.

    Args:
        maps: Directories of maps, or of one subdirectory per data set.
        mask_names: The names of each data set's masks.

    Raises:
        InputError: If a directory is missing, two have one name, or a data set has no maps.
    """
    for _, path in maps:
        if not path.is_dir():
            raise InputError(f"{path}: no such directory")
    locations = [
        (name, location) for name, path in maps for location in _locate_maps(path, mask_names)
    ]
    unnamed_paths = {location.method_path for name, location in locations if not name}
    short_names = [_get_directory_name(path) for path in unnamed_paths]
    directories: dict[str, dict[str, Path]] = {}
    for name, (method_path, dataset_name, directory) in locations:
        short_name = _get_directory_name(method_path)
        method = name or (short_name if short_names.count(short_name) == 1 else str(method_path))
        existing = directories.setdefault(method, {}).setdefault(dataset_name, directory)
        if existing != directory:
            raise InputError(f"{directory}: duplicate method name {method}, also of {existing}")
    for dataset_name in mask_names:
        missing = [method for method, paths in directories.items() if dataset_name not in paths]
        if len(missing) == len(directories):
            raise InputError(
                f"no maps for {dataset_name}: expected a directory such as METHOD/{dataset_name}"
            )
        if missing:
            logger.warning(f"No maps for {dataset_name} from {', '.join(missing)}")
    return directories


def group_by_seed(run_names: Sequence[str]) -> dict[str, list[str]]:
    """Group the names that differ only in a seed, such as a-seed1 and a-seed2, by method."""
    groups = defaultdict(list)
    for name in run_names:
        groups[_SEED_PATTERN.sub("", name) or "mean"].append(name)
    if len(groups) == len(run_names):
        raise InputError(
            "`average_seeds` requires names that differ only in a seed, such as a-seed1 and "
            f"a-seed2, got {', '.join(run_names)}"
        )
    return dict(groups)


def _locate_maps(
    directory: Path, mask_names: Mapping[str, Collection[str]]
) -> Iterator[_MapLocation]:
    """Try subdirectories named for data sets, then the path itself, then one flat directory."""
    if len(mask_names) > 1:
        subdirectories = [
            _MapLocation(directory, match[0], path)
            for path in sorted(directory.iterdir())
            if path.is_dir() and (match := _split_dataset_name(path.name, mask_names))
        ]
        if subdirectories:
            yield from subdirectories
            return
        parts = directory.parts
        for index in reversed(range(len(parts))[-2:]):
            if match := _split_dataset_name(parts[index], mask_names):
                dataset_name, remainder = match
                method_path = Path(*parts[:index], remainder, *parts[index + 1 :])
                yield _MapLocation(method_path, dataset_name, directory)
                return
        if len(set().union(*mask_names.values())) < sum(map(len, mask_names.values())):
            raise InputError(
                f"{directory}: the data sets have image names in common, so each needs a "
                f"subdirectory: {', '.join(mask_names)}"
            )
    yield from (_MapLocation(directory, name, directory) for name in mask_names)


def _split_dataset_name(text: str, dataset_names: Collection[str]) -> tuple[str, str] | None:
    """Split `unet_ORSSD` into ("ORSSD", "unet"). The data set name must be a whole word."""
    for name in sorted(dataset_names, key=len, reverse=True):
        remainder, count = re.subn(
            rf"(?i)(^|[-_. ]){re.escape(name)}(?![^-_. ])", "", text, count=1
        )
        if count:
            return name, remainder.lstrip("-_. ")
    return None


def find_specific_part(path: Path) -> str:
    """Return the last part of `path` that is not a generic name such as `test-labels`."""
    parts = _normalize_path(path).parts
    return next(part for part in reversed(parts) if not _GENERIC_NAME_PATTERN.fullmatch(part))


def _get_directory_name(path: Path) -> str:
    return _normalize_path(path).name


def _normalize_path(path: Path) -> Path:
    """Return the absolute path without resolving symbolic links."""
    return Path(normpath(path.absolute()))
