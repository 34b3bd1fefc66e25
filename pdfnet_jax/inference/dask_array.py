"""The map of a chunked xarray object, as a lazy Dask array.

One task computes what depends on the whole scene: the preprocessing and any search. Each chunk of
the map is then a task, whose input is that result and the pixels that its windows cover. So no
value depends on the chunking.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.array
import distributed
import numpy as np

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.polygonize import rasterize_detections
from pdfnet_jax.geo.arrays import Mask, SaliencyMap
from pdfnet_jax.geo.bands import BandConfig, Bands, select_bands
from pdfnet_jax.geo.raster import BandValues, Raster, raster_from_array
from pdfnet_jax.geo.scene import Preprocessing, Scene, build_scene, infer_preprocessing
from pdfnet_jax.geo.windows import Window, assemble_blocks, get_window_shape, shift_window
from pdfnet_jax.inference.pipeline import ScenePrediction
from pdfnet_jax.inference.planning import TilingPlan
from pdfnet_jax.inference.sliding_window import compute_window_slices
from pdfnet_jax.io.data_array import (
    WindowReader,
    build_map_array,
    create_chunk_reader,
    from_xarray,
    to_bands_first,
)
from pdfnet_jax.io.readers import AOI, crop_to_aoi

_MAX_TASK_INPUT_BYTES = 2**28
_WINDOWS_PER_TASK, _MAX_MERGED_TASK_SIZE = 6, 4096  # Along each axis.


def predict_chunked_array(
    image: Any,
    plan_scene: Callable[[Scene], TilingPlan],
    predict_scene: Callable[[Scene], ScenePrediction],
    *,
    bands: Bands = (),
    band_config: BandConfig = BandConfig(),
    aoi: AOI | None = None,
) -> Any:
    """Return the map of `image` as a lazy `DataArray`, with regular chunks of the same size.

    Args:
        image: A chunked `DataArray` or `Dataset`.
        plan_scene: Returns the plan that `predict_scene` follows, without reading pixels.
        predict_scene: Runs the model on a scene.
        bands: As for `open_scene`.
        band_config: As for `open_scene`.
        aoi: As for `open_scene`.
    """
    array = to_bands_first(image).data
    raster, aoi_window, aoi_mask = crop_to_aoi(from_xarray(image), aoi)
    rgb_bands, _ = select_bands(raster.bands, raster.dtype, bands, band_config, raster.name)
    plan = plan_scene(replace(build_scene(raster, Preprocessing(rgb_bands)), aoi_mask=aoi_mask))
    band_numbers = (*rgb_bands, raster.alpha_candidate) if raster.alpha_candidate else rgb_bands
    values = array[:, *aoi_window][np.subtract(band_numbers, 1)]

    # A task predicts every window that it intersects, so small chunks share a task.
    min_task_size = min(_WINDOWS_PER_TASK * plan.window_sizes[0], _MAX_MERGED_TASK_SIZE)
    task_shape = tuple(size * max(min_task_size // size, 1) for size in array.chunksize[1:])
    chunks = dask.array.core.normalize_chunks(task_shape, raster.shape)
    input_spans = [_find_input_spans(sizes, plan) for sizes in chunks]
    predictor = _ChunkPredictor(
        replace(raster, read=_raise_unbound_error),
        band_numbers,
        aoi_mask,
        input_spans,
        predict_scene,
    )
    if values.nbytes <= _MAX_TASK_INPUT_BYTES:
        task = dask.delayed(partial(predictor.prepare_from_values, bands, band_config))(values)
    else:  # Within `partial`, the array is not a dependency that Dask would load all at once.
        task = dask.delayed(partial(predictor.prepare_from_chunks, bands, band_config, values))()
    meta = np.zeros((0, 0), np.float32)
    if values.nbytes <= _MAX_TASK_INPUT_BYTES or distributed.futures_of(values):
        inputs = _gather_inputs(values, input_spans)
    else:  # As independent tasks, all the inputs would be loaded while `task` runs.
        inputs = dask.array.map_blocks(
            _compute_input, task, chunks=_get_input_chunks(values, input_spans), meta=values._meta
        )
    saliency = dask.array.map_blocks(
        _predict_chunk, inputs, task, drop_axis=0, chunks=chunks, dtype=meta.dtype, meta=meta
    )
    return build_map_array(image, saliency.rechunk(array.chunksize[1:]), aoi_window)


@dataclass(frozen=True)
class _ChunkPredictor:
    """All that the task of a chunk needs, apart from its pixels.

    Attributes:
        raster: The scene's metadata. It cannot be read.
        band_numbers: The bands of `raster` that a task's input has, in order.
        aoi_mask: As in `Scene`.
        input_spans: For each axis, the slice of the scene that each chunk's input covers.
        predict_scene: Runs the model on a scene.
        preprocessing: That of the whole scene, once it is prepared.
        detections: The result of any search, once it is prepared.
        lazy_values: The Dask array of all inputs, if it was prepared from chunks.
    """

    raster: Raster
    band_numbers: Bands
    aoi_mask: Callable[[Window], Mask] | None
    input_spans: list[list[slice]]
    predict_scene: Callable[[Scene], ScenePrediction]
    preprocessing: Preprocessing = Preprocessing()
    detections: Detections | None = None
    lazy_values: Any = None

    def prepare_from_values(
        self, bands: Bands, band_config: BandConfig, values: BandValues
    ) -> "_ChunkPredictor":
        return self._prepare_scene(bands, band_config, raster_from_array("", values).read)

    def prepare_from_chunks(
        self, bands: Bands, band_config: BandConfig, values: Any
    ) -> "_ChunkPredictor":
        """Compute the chunks on demand, since what a search reads depends on what it finds."""
        with _open_nested_scheduler() as scheduler:
            read = create_chunk_reader(values, scheduler)
            return replace(self._prepare_scene(bands, band_config, read), lazy_values=values)

    def predict_window(
        self, values: BandValues, origin: tuple[int, int], window: Window
    ) -> SaliencyMap:
        """Return a `window` of the map, from `values` that start at `origin` = (row, column)."""
        scene = self._build_scene(self._bind_raster(raster_from_array("", values).read, origin))
        if self.detections is None:
            blocks = self.predict_scene(scene).read_map(window)
        else:
            blocks = rasterize_detections(self.detections, scene, window)
        corner = window[0].start, window[1].start
        return np.fmax(assemble_blocks(blocks, get_window_shape(window), corner), 0)

    def _prepare_scene(
        self, bands: Bands, band_config: BandConfig, read: WindowReader
    ) -> "_ChunkPredictor":
        raster = self._bind_raster(read, (0, 0))
        preprocessing = infer_preprocessing(raster, bands, band_config, detect_collar=True)
        prepared = replace(self, preprocessing=preprocessing)
        detections = self.predict_scene(prepared._build_scene(raster)).detections
        return replace(prepared, detections=detections)

    def _bind_raster(self, read: WindowReader, origin: tuple[int, int]) -> Raster:
        def read_window(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
            input_bands = tuple(self.band_numbers.index(number) + 1 for number in bands)
            return read(input_bands, shift_window(window, (-origin[0], -origin[1])))

        return replace(self.raster, read=read_window)

    def _build_scene(self, raster: Raster) -> Scene:
        return replace(build_scene(raster, self.preprocessing), aoi_mask=self.aoi_mask)


def _raise_unbound_error(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
    raise AssertionError("a task may read only its input")


def _find_input_spans(chunk_sizes: tuple[int, ...], plan: TilingPlan) -> list[slice]:
    """Return, for each chunk along one axis, the slice that its sliding windows cover."""
    boundaries = [0, *itertools.accumulate(chunk_sizes)]
    spans = list(itertools.starmap(slice, itertools.pairwise(boundaries)))
    if plan.sizes:  # The chunks of a search only rasterize its detections.
        return spans
    windows = compute_window_slices(boundaries[-1], plan.window_sizes[0], plan.overlap)
    groups = ([w for w in windows if w.start < s.stop and s.start < w.stop] for s in spans)
    return [slice(group[0].start, group[-1].stop) for group in groups]


def _gather_inputs(values: Any, input_spans: list[list[slice]]) -> Any:
    """Return an array with one chunk per pair of row and column spans, which may overlap."""
    row_spans, column_spans = input_spans
    values = dask.array.concatenate([values[:, rows] for rows in row_spans], axis=1)
    values = dask.array.concatenate([values[:, :, columns] for columns in column_spans], axis=2)
    return values.rechunk(_get_input_chunks(values, input_spans), method="tasks")


def _get_input_chunks(values: Any, input_spans: list[list[slice]]) -> tuple[tuple[int, ...], ...]:
    sizes = (tuple(span.stop - span.start for span in spans) for spans in input_spans)
    return (len(values),), *sizes


def _compute_input(predictor: _ChunkPredictor, block_info: Any) -> BandValues:
    """Compute one chunk's input on this task's own thread, so that it waits for no other task."""
    _, *indices = block_info[None]["chunk-location"]
    window = (spans[i] for spans, i in zip(predictor.input_spans, indices, strict=True))
    return predictor.lazy_values[:, *window].compute(scheduler="synchronous")


def _predict_chunk(values: BandValues, predictor: _ChunkPredictor, block_info: Any) -> SaliencyMap:
    rows, columns = itertools.starmap(slice, block_info[None]["array-location"])
    indices = block_info[None]["chunk-location"]
    top, left = (spans[i].start for spans, i in zip(predictor.input_spans, indices, strict=True))
    return predictor.predict_window(values, (top, left), (rows, columns))


@contextmanager
def _open_nested_scheduler() -> Iterator[Any]:
    """Yield a scheduler that a task can wait for, even if its worker has only one thread."""
    try:
        distributed.get_worker()
    except ValueError:
        yield "synchronous"
        return
    with distributed.worker_client() as client:  # This frees the worker's thread for other tasks.
        yield client
