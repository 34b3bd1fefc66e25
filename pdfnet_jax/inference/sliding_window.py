"""Sliding windows over a scene of any size, blended as a stream."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pdfnet_jax.concurrency import get_thread_count, map_in_threads
from pdfnet_jax.geo.arrays import SaliencyMap, is_uniform
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import (
    MapBlock,
    Window,
    get_full_window,
    get_window_shape,
    shift_window,
)
from pdfnet_jax.inference.predictor import Predictor

PredictWindows = Callable[[Iterable[Window]], Iterator[SaliencyMap]]
"""Yields the probability map of each window of one scene, in order."""

_LARGE_WINDOW_SIZE = 1500  # Larger windows get two threads only, which bounds the memory.


def predict_windows(
    predictor: Predictor, scene: Scene, windows: Iterable[Window], *, skip_uniform: bool = False
) -> Iterator[SaliencyMap]:
    """Yield each window's probability map, with reading and resizing overlapped in threads.

    Args:
        predictor: The model.
        scene: The scene to read.
        windows: Its windows.
        skip_uniform: Give 0, without a model call, to a window that contains only noise.

    Yields:
        Maps that are NaN on nodata and outside the AOI.
    """

    def predict_window(window: Window) -> SaliencyMap:
        pixels, valid, is_requested = scene.read_in_aoi(window)
        if not is_requested.any() or (skip_uniform and is_uniform(pixels, valid)):
            saliency = np.zeros(valid.shape, np.float32)
        else:
            (saliency,) = predictor([pixels], [valid], is_window=valid.shape != scene.shape)
        saliency[~is_requested] = np.nan
        return saliency

    groups = itertools.groupby(windows, lambda w: max(get_window_shape(w)) > _LARGE_WINDOW_SIZE)
    for is_large, group in groups:
        thread_count = 2 if is_large else get_thread_count() + predictor.capacity
        yield from map_in_threads(predict_window, group, thread_count=thread_count, warm_up=True)


def compute_window_slices(length: int, window_size: int, overlap: float = 2 / 3) -> list[slice]:
    """Return the sliding-window slices for one axis. The last slice ends at `length`.

    Args:
        length: Axis length in pixels.
        window_size: Window size in pixels.
        overlap: Overlap of adjacent windows, as a fraction of `window_size` in [0, 1).
    """
    stride = window_size - int(overlap * window_size)
    starts = [*range(0, length - window_size, stride), max(length - window_size, 0)]
    return [slice(start, min(start + window_size, length)) for start in starts]


def blend_windows(
    predict: PredictWindows,
    shape: tuple[int, int],
    window_size: int,
    overlap: float = 2 / 3,
    output_window: Window | None = None,
) -> Iterator[MapBlock]:
    """Run one sliding-window pass, and yield each block of the map as soon as it is final.

    Args:
        predict: Predicts the windows.
        shape: The scene's height and width.
        window_size: Window size in pixels.
        overlap: Overlap of adjacent windows, as a fraction of `window_size`.
        output_window: The part of the map to compute. The default is all of it.
    """
    output_window = output_window or get_full_window(shape)
    row_slices, column_slices = (
        [
            s
            for s in compute_window_slices(length, window_size, overlap)
            if _intersect_slices(s, requested)
        ]
        for length, requested in zip(shape, output_window, strict=True)
    )
    maps = predict(itertools.product(row_slices, column_slices))
    vertical_blenders = [_AxisBlender(row_slices, axis=0) for _ in column_slices]
    for _ in row_slices:
        horizontal_blender = _AxisBlender(column_slices, axis=1)
        for vertical_blender in vertical_blenders:
            final_columns, strip = horizontal_blender.add_map(next(maps))
            final_rows, block = vertical_blender.add_map(strip)
            rows = _intersect_slices(final_rows, output_window[0])
            columns = _intersect_slices(final_columns, output_window[1])
            if rows and columns:
                offset = -final_rows.start, -final_columns.start
                yield MapBlock((rows, columns), block[shift_window((rows, columns), offset)])


def _intersect_slices(first: slice, second: slice) -> slice | None:
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    return slice(start, stop) if start < stop else None


class _AxisBlender:
    """Cross-fades overlapping maps along one axis. Where they agree, the result is exact."""

    def __init__(self, slices: list[slice], axis: int) -> None:
        boundaries = [*(span.start for span in slices), slices[-1].stop]
        self._final_slices = itertools.starmap(slice, itertools.pairwise(boundaries))
        self._axis = axis
        self._pending: SaliencyMap | None = None

    def add_map(self, saliency: SaliencyMap) -> tuple[slice, SaliencyMap]:
        """Blend in the next map, and return the slice that is now final, with its values."""
        saliency = saliency.swapaxes(0, self._axis)
        if self._pending is not None and (overlap := len(self._pending)):
            saliency = saliency.copy(order="K")
            # A window is least reliable at its border, where it cuts objects and lacks context.
            ramp = np.sin(np.linspace(0, np.pi / 2, overlap + 2, dtype=np.float32)[1:-1, None]) ** 2
            saliency[:overlap] = self._pending + ramp * (saliency[:overlap] - self._pending)
        final_slice = next(self._final_slices)
        final, pending = np.split(saliency, [final_slice.stop - final_slice.start])
        self._pending = pending.copy(order="K")
        return final_slice, final.swapaxes(0, self._axis)
