"""Chooses the window sizes for a scene, and the range of object sizes to search for."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.sizes import (
    MAX_WINDOW_SIZE,
    MIN_WINDOW_SIZE,
    SizeRange,
    is_scene_sized,
    parse_length,
    resolve_window_size,
)
from pdfnet_jax.inference.sliding_window import compute_window_slices

if TYPE_CHECKING:
    from pdfnet_jax.few_shot.model import ClassDetector

ObjectSize = str | int | float | Sequence[int | float]

MIN_OBJECT_LENGTH = 6  # Pixels. No model segments a shorter object.
WINDOW_TO_OBJECT_RATIO = 3.5  # The models are most accurate at this ratio.

_DEFAULT_WINDOW_SIZES = (384, 1024, 2560)
_DEFAULT_MIN_LENGTH = 48.0  # Most shorter detections are road markings or parts of roofs.
_MIN_LENGTH_FRACTION = 1 / 32  # Of an image's size. Objects this long are salient in all of it.
_CALLS_PER_MEGAPIXEL, _MIN_CALL_BUDGET = 25, 50.0
_MIN_SCALE_STEP = 1.5  # A window that is closer to the image's size adds no new scale.
_MAX_WINDOW_ASPECT = 3
_LENGTH_RATIO_PER_WINDOW = 9.0  # The longest object that one window size covers, over the shortest.
_SINGLE_SIZE_MARGIN, _SIZE_RANGE_MARGIN = 1.5, 1.15  # Factors, since a measured length is inexact.


@dataclass(frozen=True)
class TilingPlan:
    """How to run a model over one scene.

    Attributes:
        window_sizes: The window size of each sliding-window pass, in pixels and ascending.
        sizes: The object lengths to search for, in pixels. Without them there is one pass and no
            search, and the map is the model's own output.
        max_calls: The search's budget of model calls.
        is_ground_size: Whether `sizes` derive from meters, so that pixel shape matters.
        min_tiled_length: Only the coarsest pass proposes objects that are shorter than this.
    """

    window_sizes: tuple[int, ...]
    sizes: SizeRange | None = None
    max_calls: float = math.inf
    is_ground_size: bool = False
    min_tiled_length: float = 0.0

    @property
    def overlap(self) -> float:
        """The overlap of adjacent windows. Passes that only generate proposals need little."""
        return 1 / 4 if self.sizes else 2 / 3

    def count_windows(self, shape: tuple[int, int]) -> int:
        """Return the number of windows in all passes over a scene of `shape`."""
        return sum(
            math.prod(len(compute_window_slices(length, size, self.overlap)) for length in shape)
            for size in self.window_sizes
        )

    def format_summary(self, scene: Scene) -> str:
        """Return a log message, which is empty if the model runs once on the whole image."""
        windows = ", ".join(f"{min(size, max(scene.shape)):,}" for size in self.window_sizes)
        if not self.sizes:
            is_single_call = self.window_sizes[0] >= max(scene.shape)
            return "" if is_single_call else f"predicting with a sliding window of {windows} px"
        sizes = str(self.sizes)
        if georeference := scene.earth_georeference:
            sizes = f"{self.sizes.to_meters(georeference.compute_gsd(scene.shape))} ({sizes})"
        return f"searching for objects of {sizes}, with windows of {windows} px"


@dataclass(frozen=True, kw_only=True)
class DensePlan(TilingPlan):
    """How to run a few-shot model over one scene, in a single pass.

    Attributes:
        detectors: The detector of each class, with its zoom and sizes in the scene's pixels.
        margin: The context that a window adds on each side of its part of the scene, in pixels.
    """

    detectors: tuple["ClassDetector", ...]
    margin: int

    def count_windows(self, shape: tuple[int, int]) -> int:
        """Return the number of windows in a scene of `shape`."""
        return math.prod(math.ceil(length / self.window_sizes[0]) for length in shape)


def plan_tiling(
    scene: Scene,
    window: int | str | None = None,
    sizes: SizeRange | None = None,
    training_window: int = 0,
    *,
    needs_detections: bool = False,
) -> TilingPlan:
    """Plan by the first that applies: `window`, `sizes`, `training_window`, the default search.

    Args:
        scene: The scene.
        window: The user's window size, in pixels or as in "500m".
        sizes: The user's or the model's object sizes.
        training_window: The size of the georeferenced tiles that the model was trained on, or 0.
        needs_detections: Whether objects are requested. If not, the map of a small image with
            neither a georeference nor an AOI is one model call, as the benchmarks expect.
    """
    is_ground_size = bool(sizes and sizes.is_metric)
    sizes = sizes and _clip_size_range(sizes.to_pixels(scene), scene)
    if window is not None:
        window_size = resolve_window_size(window, scene)
        return TilingPlan((window_size,), sizes, is_ground_size=is_ground_size)
    if sizes:
        window_sizes = _fit_window_sizes(select_window_sizes(sizes), scene.shape)
        return TilingPlan(window_sizes, sizes, is_ground_size=is_ground_size)
    if training_window and scene.georeference:
        return TilingPlan((max(training_window, MIN_WINDOW_SIZE),))
    if needs_detections or scene.georeference or scene.aoi_mask or is_scene_sized(scene.shape):
        return _plan_default_search(scene.shape)
    return TilingPlan((max(scene.shape),))


def parse_object_size(size: ObjectSize) -> SizeRange:
    """Parse one length or two, such as "30m-90m", "40m", 60 or (40, 120), and add a margin."""
    text = str(size) if isinstance(size, str | int | float) else "-".join(map(str, size))
    bounds = [parse_length(bound) for bound in re.split("[-\N{EN DASH}]", text)]
    lengths = sorted(bound[0] for bound in bounds if bound and 0 < bound[0] < math.inf)
    units = {bound[1] for bound in bounds if bound and bound[1]}
    if len(lengths) != len(bounds) or len(bounds) > 2 or len(units) > 1:
        raise InputError(
            "invalid `object_size`: expected a length or a range in meters (40m, 30m-90m) or in "
            f"pixels (80, 60-180), got {text!r}"
        )
    margin = _SIZE_RANGE_MARGIN if lengths[0] < lengths[-1] else _SINGLE_SIZE_MARGIN
    return SizeRange(lengths[0], lengths[-1], units == {"m"}).widen(margin)


def select_window_sizes(sizes: SizeRange) -> list[int]:
    """Return the fewest window sizes that cover object `sizes` in pixels."""
    length_ratio = sizes.max_length / sizes.min_length
    count = max(math.ceil(math.log(length_ratio, _LENGTH_RATIO_PER_WINDOW)), 1)
    lengths = np.geomspace(sizes.min_length, sizes.max_length, 2 * count + 1)[1::2]
    # Rounding to half octaves gives similar size ranges identical results.
    base_size = _DEFAULT_WINDOW_SIZES[0]
    octaves = np.rint(2 * np.log2(WINDOW_TO_OBJECT_RATIO * lengths / base_size)) / 2
    window_sizes = (base_size * 2**octaves).clip(MIN_WINDOW_SIZE, MAX_WINDOW_SIZE)
    return window_sizes.round().astype(int).tolist()


def _plan_default_search(shape: tuple[int, int]) -> TilingPlan:
    image_size = max(shape)
    window_sizes = [size for size in _DEFAULT_WINDOW_SIZES if _MIN_SCALE_STEP * size <= image_size]
    if len(window_sizes) < len(_DEFAULT_WINDOW_SIZES):
        window_sizes.append(min(image_size, _DEFAULT_WINDOW_SIZES[-1]))
    min_length = np.clip(_MIN_LENGTH_FRACTION * image_size, MIN_OBJECT_LENGTH, _DEFAULT_MIN_LENGTH)
    return TilingPlan(
        _fit_window_sizes(window_sizes, shape),
        SizeRange(float(min_length), math.inf),
        max_calls=max(_CALLS_PER_MEGAPIXEL * math.prod(shape) / 1e6, _MIN_CALL_BUDGET),
        min_tiled_length=_DEFAULT_MIN_LENGTH,
    )


def _fit_window_sizes(window_sizes: Sequence[int], shape: tuple[int, int]) -> tuple[int, ...]:
    """Clip the sizes to the image, and drop duplicates and those that would distort a strip."""
    smallest, *others = (min(size, max(shape)) for size in window_sizes)
    others = [size for size in others if size <= _MAX_WINDOW_ASPECT * min(shape)]
    return tuple(dict.fromkeys([smallest, *others]))


def _clip_size_range(sizes: SizeRange, scene: Scene) -> SizeRange:
    diagonal = math.hypot(*scene.shape)
    if sizes.max_length < MIN_OBJECT_LENGTH or sizes.min_length > min(diagonal, MAX_WINDOW_SIZE):
        raise InputError(
            f"{scene.name}: invalid `object_size`: expected at least {MIN_OBJECT_LENGTH} px, and "
            f"at most the image's diagonal or {MAX_WINDOW_SIZE:,} px, got {sizes}"
        )
    max_length = min(sizes.max_length, diagonal)
    return SizeRange(max(sizes.min_length, MIN_OBJECT_LENGTH), max(max_length, MIN_OBJECT_LENGTH))
