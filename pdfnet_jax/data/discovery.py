"""Pair discovery: matches images to masks, and assigns splits, by directory and file names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from pdfnet_jax.data.listing import Listing, list_source
from pdfnet_jax.data.naming import (
    BASIC_NAMING,
    EXPORT_NAMING,
    PREVIEW_AFFIX,
    NamingConvention,
    PathInfo,
)
from pdfnet_jax.data.pairs import Pair, Splits
from pdfnet_jax.data.split_lists import read_split_lists
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import (
    File,
    is_image_file,
    is_unsupported_image,
    is_vector_file,
    log_skipped_files,
    normalize_stem,
)


@dataclass
class _FileGroup:
    """The images and masks of one dataset and split, both keyed by the image's stem."""

    images: dict[str, File] = field(default_factory=dict)
    masks: dict[str, File] = field(default_factory=dict)


_FileGroups = dict[PathInfo, _FileGroup]


def _raise_input_error(message: str) -> None:
    raise InputError(message)


def find_pairs(source: Path, *, on_unpaired: Callable[[str], None] = _raise_input_error) -> Splits:
    """Find the image and mask pairs in a directory or zip archive.

    A pair's split comes from its directory names or a split list. The default is "train".

    Args:
        source: The directory or zip archive.
        on_unpaired: Receives an error message for each image, mask or split list entry that has no
            counterpart. By default, it raises `InputError`.

    Raises:
        InputError: If `source` has no masks, duplicate names or an invalid split list.
    """
    listing = list_source(source)
    image_files = {path: file for path, file in listing.items() if is_image_file(path)}
    # Polygon files are the ground truth only if there are no masks.
    groups = _select_grouping(image_files) or _group_with_polygons(listing)
    if not groups:
        raise InputError(
            f"{source}: no images with masks; use directories named images and masks, "
            "and export COCO, LabelMe or YOLO labels as masks"
        )
    has_several_datasets = len({key.other_words for key in groups if groups[key].masks}) > 1
    image_stems = {stem for group in groups.values() for stem in group.images}
    entries = {} if all(info.split for info in groups) else read_split_lists(listing, image_stems)
    # A training list is exhaustive, because the images that it omits may be the test set.
    default_split = None if any(entry.split == "train" for entry in entries.values()) else "train"
    splits: Splits = defaultdict(list)
    for info, group in groups.items():
        if not group.masks and info.split in ("validation", "test"):
            continue  # Competitions withhold these masks.
        for stem in sorted(group.images.keys() | group.masks.keys()):
            split = info.split or (entries[stem].split if stem in entries else default_split)
            if not split:
                continue
            if stem in group.images and stem in group.masks:
                name = "/".join((*info.other_words, stem)) if has_several_datasets else stem
                splits[split].append(Pair(name, group.images[stem], group.masks[stem]))
            else:
                on_unpaired(_format_unpaired_error(stem, group))
    for stem, entry in entries.items():
        if stem not in image_stems:
            on_unpaired(f"{entry.list_file}: lists {stem!r}, but there is no such image")
    _log_unused_images(listing, splits)
    return {split: sorted(pairs, key=lambda pair: pair.name) for split, pairs in splits.items()}


def _format_unpaired_error(stem: str, group: _FileGroup) -> str:
    has_both_roles = group.images and group.masks
    hint = "" if has_both_roles else "; use matching directory names, such as images and masks"
    if stem in group.images:
        return f"{group.images[stem]}: unpaired image: no mask has the same stem{hint}"
    return f"{group.masks[stem]}: unpaired mask: no image has the same stem{hint}"


def _log_unused_images(listing: Listing, splits: Splits) -> None:
    used_names = {str(file) for pairs in splits.values() for pair in pairs for file in pair.files}
    unused_files = (
        file
        for path, file in listing.items()
        if (is_image_file(path) or is_unsupported_image(path)) and str(file) not in used_names
    )
    log_skipped_files(unused_files, "not in any pair or split")


def _select_grouping(listing: Listing) -> _FileGroups:
    """Group by the first naming convention that pairs all files, or else that pairs more."""
    groupings: list[_FileGroups] = []
    errors: list[InputError] = []
    for convention in (BASIC_NAMING, EXPORT_NAMING):
        try:
            groups = _group_files(listing, convention)
        except InputError as error:
            errors.append(error)
            continue
        if groups and all(group.images.keys() == group.masks.keys() for group in groups.values()):
            return groups
        groupings.append(groups)
    best_grouping = max(groupings, key=_count_pairs, default={})
    if errors and not _count_pairs(best_grouping):
        raise errors[0]
    return best_grouping


def _count_pairs(groups: _FileGroups) -> int:
    return sum(len(group.images.keys() & group.masks.keys()) for group in groups.values())


def _parse_directories(paths: list[PurePosixPath], convention: NamingConvention) -> list[PathInfo]:
    """Parse each path's directories, except common ancestors such as `my-test-images`."""
    common_parts = Path(os.path.commonpath([path.parent for path in paths])).parts
    keyword_parts = [part for part in common_parts if not convention.parse_path(part).other_words]
    return [
        convention.parse_path(*keyword_parts, *path.parts[len(common_parts) : -1]) for path in paths
    ]


def _group_files(listing: Listing, convention: NamingConvention) -> _FileGroups:
    is_basic = convention is BASIC_NAMING
    paths = [path for path in listing if is_basic or not PREVIEW_AFFIX.search(path.stem)]
    if not paths:
        return {}
    infos = _parse_directories(paths, convention)
    if any(map(is_vector_file, paths)):
        roles = ["mask" if is_vector_file(path) else "image" for path in paths]
    else:
        roles = _infer_roles(paths, infos, convention)
    groups: _FileGroups = defaultdict(_FileGroup)
    for path, info, role in zip(paths, infos, roles, strict=True):
        if role in ("image", "mask"):
            group = groups[replace(info, role=None)]
            stem = BASIC_NAMING.mask_affix.sub("", normalize_stem(path))
            _add_unique_file(group.masks if role == "mask" else group.images, stem, listing[path])
    if not any(group.masks for group in groups.values()):
        return {}
    return {
        info: group if is_basic else _match_mask_stems(group, convention)
        for info, group in groups.items()
    }


def _add_unique_file(files: dict[str, File], stem: str, file: File) -> None:
    if stem in files:
        raise InputError(f"{file}: has the same stem as {files[stem]}; remove one of them")
    files[stem] = file


def _match_mask_stems(group: _FileGroup, convention: NamingConvention) -> _FileGroup:
    """Key each mask by its image's stem, if they differ by affixes such as `_sat` or `mask_`."""
    image_stems = {_strip_affix(stem, convention.image_affix): stem for stem in group.images}
    masks: dict[str, File] = {}
    for stem, file in group.masks.items():
        base_stem = _strip_affix(stem, convention.mask_affix)
        image_stem = stem if stem in group.images else image_stems.get(base_stem, base_stem)
        _add_unique_file(masks, image_stem, file)
    return _FileGroup(group.images, masks)


def _strip_affix(stem: str, affix: re.Pattern) -> str:
    return "" if affix.fullmatch(f"_{stem}") else affix.sub("", stem)


def _group_with_polygons(listing: Listing) -> _FileGroups:
    """Pair each image with its own polygon file, or all with one file such as `labels.gpkg`."""
    image_files = {path: file for path, file in listing.items() if is_image_file(path)}
    vector_files = {path: file for path, file in listing.items() if is_vector_file(path)}
    if len(vector_files) != 1:
        return _select_grouping(image_files | vector_files) if vector_files else {}
    ((vector_path, vector_file),) = vector_files.items()
    has_mask_name = BASIC_NAMING.parse_path(*vector_path.with_suffix("").parts).role == "mask"
    if not has_mask_name and set(map(normalize_stem, image_files)) != {normalize_stem(vector_path)}:
        return {}
    aliases = {path.with_suffix(vector_path.suffix): vector_file for path in image_files}
    return _group_files(image_files | aliases, BASIC_NAMING)


def _infer_roles(
    paths: list[PurePosixPath], infos: list[PathInfo], convention: NamingConvention
) -> list[str]:
    """Infer roles from directory names, or from file names: `a.jpg` and `a_mask.png` or `a.png`."""
    roles = [info.role or "" for info in infos]
    if "mask" in roles:
        if "image" in roles or convention is BASIC_NAMING:
            return roles
        # As in CamVid, where `train` contains the images for the masks in `trainannot`.
        mask_groups = {replace(info, role=None) for info in infos if info.role == "mask"}
        return [
            "image" if info in mask_groups and path.parent.name else role
            for path, info, role in zip(paths, infos, roles, strict=True)
        ]
    affix = convention.mask_affix
    mask_flags = [bool(affix.search(f"_{path.stem}") or affix.search(path.stem)) for path in paths]
    if not any(mask_flags):
        mask_flags = [path.suffix.lower() == ".png" for path in paths]
    return roles if all(mask_flags) else ["mask" if is_mask else "image" for is_mask in mask_flags]
