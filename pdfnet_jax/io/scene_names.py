"""Pairing of scenes with their outputs and labels, by relative path."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import IMAGE_SUFFIXES, normalize_stem
from pdfnet_jax.text import escape_unprintable

# In the layouts of YOLO, COCO, VOC and DOTA, an image's path and its labels' differ only in these.
_LAYOUT_DIRECTORIES = frozenset(
    {".", "images", "jpegimages", "labels", "annotations", "labeltxt", "obj_train_data"}
)


def to_scene_key(relative_path: PurePosixPath) -> str:
    """Return the key that pairs a scene with its outputs and its labels."""
    return str(relative_path.with_name(normalize_stem(relative_path)))


def split_scene_name(name: str) -> tuple[str, ...]:
    """Return the path components that identify a scene."""
    *directories, stem = re.split(r"[/\\]", escape_unprintable(unicodedata.normalize("NFC", name)))
    return *(part for part in directories if part.lower() not in _LAYOUT_DIRECTORIES), stem


def remove_image_suffix(file_name: str) -> str:
    """Return the scene name of an image's path, which may already lack its suffix."""
    suffix = PurePosixPath(file_name).suffix
    return file_name.removesuffix(suffix) if suffix.lower() in IMAGE_SUFFIXES else file_name


def match_scene_names(
    scene_names: Iterable[str], label_names: Iterable[str], source: object
) -> dict[str, str]:
    """Return the label name of each scene that has one.

    Two names match if they are equal, or else if one path ends with the other. So "a" matches
    "2023/a", but "2024/a" does not.

    Args:
        scene_names: The relative paths of the scenes, without suffixes.
        label_names: The paths by which labels refer to scenes, without suffixes.
        source: Where `label_names` are from, for error messages.

    Raises:
        InputError: If a name matches several.
    """
    scenes = {name: split_scene_name(name) for name in scene_names}
    labels = {name: split_scene_name(name) for name in label_names}
    labels_by_path = {parts: name for name, parts in labels.items()}
    matches = {
        name: name if name in labels else labels_by_path[parts]
        for name, parts in scenes.items()
        if parts in labels_by_path
    }
    unmatched_by_stem = defaultdict(list)
    for name in sorted(labels.keys() - set(matches.values())):
        unmatched_by_stem[labels[name][-1]].append(name)
    scenes_by_label: dict[str, str] = {}
    for scene, parts in scenes.items():
        for label in unmatched_by_stem[parts[-1]] if scene not in matches else ():
            if any(a != b for a, b in zip(parts[::-1], labels[label][::-1], strict=False)):
                continue
            other_label = matches.setdefault(scene, label)
            other_scene = scenes_by_label.setdefault(label, scene)
            if (other_label, other_scene) != (label, scene):
                names = f"{other_label!r} and {label!r} both match the scene {scene!r}"
                if other_scene != scene:
                    names = f"{label!r} matches both scenes {other_scene!r} and {scene!r}"
                raise InputError(f"{source}: {names}; use the same relative paths for both")
    return matches
