"""Ground-truth labels: the files that a path has, and which of their labels each scene takes."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
import shapely

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.georeference import Geometries
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.io.files import is_vector_file, list_directory
from pdfnet_jax.io.label_formats import (
    PER_IMAGE_SUFFIXES,
    Annotation,
    LabelFile,
    Units,
    is_json_label_file,
    read_label_file,
)
from pdfnet_jax.io.label_geometry import (
    LabelGroup,
    Labels,
    clip_polygons,
    get_typical_length,
    is_on_valid_pixels,
    repair_polygons,
)
from pdfnet_jax.io.scene_names import match_scene_names, split_scene_name, to_scene_key


class LabelFiles:
    """The labels of a set of scenes.

    Labels refer to a scene by their file's name in a directory, by a COCO image or by a `scene`
    attribute. A scene that none refers to takes the labels of no particular scene, by location.

    Args:
        path: A label file, or a directory of them.
        scene_names: The relative paths of the scenes, without suffixes.
        layer: The layer of a GeoPackage that has several.
        class_field: The attribute of a vector file that has the class. By default `class`, if any.
        object_size: The length of the objects that are labeled by points.
        excluded_files: Resolved paths in the directory that are not labels.

    Attributes:
        files: The label files that were read.
        groups: Their labels.
        class_names: The sorted classes of the labels that are not rejected.
    """

    def __init__(
        self,
        path: Path,
        scene_names: Iterable[str],
        *,
        layer: str | None = None,
        class_field: str | None = None,
        object_size: SizeRange | None = None,
        excluded_files: Collection[Path] = (),
    ) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        self.path, self.object_size, self._scene_names = path, object_size, list(scene_names)
        files = self._list_files(excluded_files)
        self.files = list(files.values())
        self.groups = [
            group
            for key, file in files.items()
            for group in _split_groups(file, key, read_label_file(file, layer, class_field))
        ]
        self._scene_groups = self._assign_groups(files)
        self.class_names = self._complete_class_names()
        for group in self.groups:
            if group.labels.is_point.any() and not object_size:
                raise InputError(f"{group.path}: has points; set `object_size` to their length")

    def count_labels(self) -> int:
        """Return the number of objects in all files, including those outside every scene."""
        return sum(int(np.sum(~(g.labels.is_rejected | g.labels.is_crowd))) for g in self.groups)

    def get_named_groups(self, scene_name: str) -> list[LabelGroup]:
        """Return the labels that refer to a scene by name."""
        return self._scene_groups.get(scene_name, [])

    @cached_property
    def unassigned_groups(self) -> list[LabelGroup]:
        """The labels that refer to none of the scenes by name."""
        assigned = {group for groups in self._scene_groups.values() for group in groups}
        return [group for group in self.groups if group not in assigned]

    def select_groups(self, scene_name: str, *, is_on_earth: bool) -> list[LabelGroup]:
        """Return the labels that apply to a scene, by name or else by location.

        Raises:
            InputError: If one file has no scene names, and is for several scenes without a CRS.
        """
        named = self.get_named_groups(scene_name)
        anonymous = [group for group in self.unassigned_groups if not group.name]
        if is_on_earth:
            if named:  # Such as labels that were added to the output of `predict`.
                return named + [group for group in anonymous if group.units == Units.MAP]
            if located := [g for g in self.unassigned_groups if self._is_shared(g, scene_name)]:
                return located
        if anonymous and len(self._scene_names) > 1:
            raise InputError(
                f"{self.path}: has labels that name no scene, and no CRS locates them on "
                f"{scene_name}; use one label file per image, named like the image"
            )
        return named + anonymous

    def read_unclipped(self, scene: Scene, scene_name: str) -> Labels:
        """Return all labels that may be on a scene, in its (column, row)."""
        groups = self.select_groups(scene_name, is_on_earth=bool(scene.earth_georeference))
        labels = Labels.concatenate(group.to_pixels(scene) for group in groups)
        polygons = labels.polygons.copy()
        if self.object_size and labels.is_point.any():
            radius = get_typical_length(self.object_size.to_pixels(scene)) / 2
            points = polygons[labels.is_point]
            polygons[labels.is_point] = shapely.buffer(points, radius, cap_style="square")
        return replace(labels, polygons=repair_polygons(polygons))

    def read_labels(self, scene: Scene, scene_name: str) -> Labels:
        """Return the labels on a scene's valid pixels, in its (column, row), and clipped to it."""
        labels = self.read_unclipped(scene, scene_name)
        polygons = clip_polygons(labels.polygons, shapely.box(0, 0, *scene.shape[::-1]))
        is_kept = is_on_valid_pixels(polygons, scene) & ~labels.is_crowd
        return replace(labels, polygons=polygons)[is_kept]

    def read_for_scene(self, scene: Scene, scene_name: str) -> Geometries:
        """Return the polygons of `read_labels` that are not rejected."""
        labels = self.read_labels(scene, scene_name)
        return labels.polygons[~labels.is_rejected]

    def _list_files(self, excluded_files: Collection[Path]) -> dict[str, Path]:
        """Return the files by scene key. Of several formats with one key, the first is used."""
        if not self.path.is_dir():
            # Other formats may cover many scenes, whatever the file's name.
            is_per_image = self.path.suffix.lower() in PER_IMAGE_SUFFIXES
            key = to_scene_key(PurePosixPath(self.path.name))
            return {key if is_per_image and len(self._scene_names) > 1 else "": self.path}
        files = find_vector_files(self.path, excluded_files)
        stems = {split_scene_name(name)[-1] for name in self._scene_names}
        for relative_path, file in list_directory(self.path).items():
            key, suffix = to_scene_key(relative_path), file.suffix.lower()
            # Unless it is named like a scene, a text file is more likely a list or a license.
            is_per_image = suffix in PER_IMAGE_SUFFIXES and split_scene_name(key)[-1] in stems
            if is_per_image or (suffix == ".json" and is_json_label_file(file)):
                files.setdefault(key, file)
        if not files:
            raise InputError(
                f"{self.path}: contains no GeoJSON, GeoPackage, Shapefile or COCO file, and no "
                "YOLO, Pascal VOC or DOTA file that is named like a scene"
            )
        return files

    def _assign_groups(self, files: dict[str, Path]) -> dict[str, list[LabelGroup]]:
        """Return the labels that refer to each scene by name."""
        by_name, by_path = defaultdict(list), defaultdict(list)
        for group in self.groups:
            by_path[group.path].append(group)
        scene_groups, keys = {}, filter(None, files)
        for scene_name, key in match_scene_names(self._scene_names, keys, self.path).items():
            # In a scene's own file, a single `scene` value is redundant, and may be outdated.
            if len({group.name for group in by_path[files[key]]} - {key}) <= 1:
                scene_groups[scene_name] = by_path[files[key]]
        assigned = {group for groups in scene_groups.values() for group in groups}
        for group in self.groups:
            if group.name and group not in assigned:
                by_name[group.name].append(group)
        for scene_name, name in match_scene_names(self._scene_names, by_name, self.path).items():
            scene_groups[scene_name] = scene_groups.get(scene_name, []) + by_name[name]
        return scene_groups

    def _is_shared(self, group: LabelGroup, scene_name: str) -> bool:
        """Return whether unassigned labels apply to a georeferenced scene, by their location."""
        if group.units != Units.MAP:
            return False
        *directories, stem = split_scene_name(group.name)
        *scene_directories, scene_stem = split_scene_name(scene_name)
        if not directories or directories == scene_directories[: len(directories)]:
            return True
        # The labels in 2023/ are not for a scene in 2024/.
        return stem != scene_stem and tuple(directories) not in self._scene_directories

    @cached_property
    def _scene_directories(self) -> set[tuple[str, ...]]:
        return {split_scene_name(name)[:-1] for name in self._scene_names}

    def _complete_class_names(self) -> list[str]:
        """Return the classes. If there is only one, give it to the labels that have none."""
        objects = [(g.path, g.labels.class_names[~g.labels.is_rejected]) for g in self.groups]
        class_names = sorted({name for _, names in objects for name in names} - {""})
        if len(class_names) == 1:
            for group in self.groups:
                group.labels.class_names[group.labels.class_names == ""] = class_names[0]
        elif class_names and (paths := [path for path, names in objects if "" in names]):
            raise InputError(
                f"{paths[0]}: has a label with no class, while others are {', '.join(class_names)}"
            )
        return class_names


def find_vector_files(directory: Path, excluded_files: Collection[Path] = ()) -> dict[str, Path]:
    """Return a directory's vector files by scene key. Of several formats, the first is used."""
    files: dict[str, Path] = {}
    for relative_path, file in list_directory(directory).items():
        if is_vector_file(file) and file.resolve() not in excluded_files:
            files.setdefault(to_scene_key(relative_path), file)
    return files


def _split_groups(path: Path, key: str, file: LabelFile) -> list[LabelGroup]:
    """Group a file's labels by scene name, which defaults to the file's `key`."""
    annotations: dict[str, list[Annotation]] = {name: [] for name in file.image_shapes}
    for annotation in file.annotations:
        annotations.setdefault(annotation.scene_name, []).append(annotation)
    return [
        LabelGroup(
            path,
            name or key,
            Labels.from_annotations(items),
            file.units,
            file.crs,
            file.image_shapes.get(name, (0, 0)),
        )
        for name, items in (annotations or {"": []}).items()
    ]
