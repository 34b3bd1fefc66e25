"""Conversions between a probability map, in blocks, and detections."""

from collections.abc import Iterable, Iterator

import numpy as np
import shapely
from scipy import ndimage

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.geo.arrays import to_uint8
from pdfnet_jax.geo.polygons import polygonize_labels, rasterize_values
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import MapBlock, Window, get_window_shape, iterate_tiles, shift_window

_BLOCK_SIZE = 1024


class _Polygonizer:
    """Collects the components of each block, and then merges them across block borders."""

    def __init__(self, threshold: float = 0.5, min_length: float = 0.0) -> None:
        self._threshold, self._min_length = threshold, min_length
        self._polygons: list[shapely.Polygon] = []
        self._score_sums: list[float] = []
        self._touches_border: list[bool] = []

    def add_block(self, block: MapBlock) -> None:
        """Polygonize one block. It is quantized first, so the result matches the written map."""
        values = to_uint8(block.saliency)
        if not (is_foreground := values > 255 * self._threshold).any():
            return
        labels, _ = ndimage.label(is_foreground)
        score_sums = np.bincount(labels[is_foreground], values[is_foreground])
        border_labels = np.r_[*labels[[0, -1]], *labels.T[[0, -1]]]
        touches_border = np.bincount(border_labels, minlength=len(score_sums)) > 0
        if self._min_length:
            shapes = np.array([(0, 0), *map(get_window_shape, ndimage.find_objects(labels))])
            labels *= (touches_border | (np.hypot(*shapes.T) >= self._min_length))[labels]
        for polygon, label in polygonize_labels(labels, block.window):
            self._polygons.append(shapely.normalize(polygon))
            self._score_sums.append(score_sums[label])
            self._touches_border.append(bool(touches_border[label]))

    def to_detections(self) -> Detections:
        """Merge the components across block borders. A score is a mean probability."""
        pieces, score_sums = np.array(self._polygons, object), np.array(self._score_sums)
        is_cut = np.array(self._touches_border, bool)
        merged = shapely.get_parts(shapely.disjoint_subset_union_all(pieces[is_cut]))
        merged = merged[~shapely.is_empty(merged)]
        piece_tree = shapely.STRtree(shapely.point_on_surface(pieces[is_cut]))
        merged_indices, piece_indices = piece_tree.query(merged, predicate="contains")
        merged_sums = np.bincount(merged_indices, score_sums[is_cut][piece_indices], len(merged))

        # Neither the vertices nor the order may depend on the block boundaries.
        merged = shapely.normalize(shapely.simplify(shapely.normalize(merged), 0))
        polygons = np.concatenate([pieces[~is_cut], merged])
        scores = np.concatenate([score_sums[~is_cut], merged_sums]) / (255 * shapely.area(polygons))
        return Detections(polygons, scores)[np.lexsort(shapely.bounds(polygons).T)]


def polygonize_blocks(
    blocks: Iterable[MapBlock], threshold: float = 0.5, min_length: float = 0.0
) -> Detections:
    """Return one detection per 4-connected component of a map, with its mean probability.

    Args:
        blocks: The map. Only one block is in memory at a time.
        threshold: The probability above which a pixel is foreground.
        min_length: Components whose box diagonal is shorter may be skipped, which saves time.
    """
    polygonizer = _Polygonizer(threshold, min_length)
    for block in blocks:
        polygonizer.add_block(block)
    return polygonizer.to_detections()


def rasterize_detections(
    detections: Detections, scene: Scene, window: Window
) -> Iterator[MapBlock]:
    """Yield a `window` of the map that holds each score inside its polygon, and 0 elsewhere.

    Where polygons overlap, the smaller one is on top. Nodata pixels are NaN.
    """
    detections = detections[np.argsort(-shapely.area(detections.polygons), kind="stable")]
    tree = shapely.STRtree(detections.polygons)
    with scene.cache_rows(_BLOCK_SIZE):
        for tile in iterate_tiles(get_window_shape(window), _BLOCK_SIZE):
            rows, columns = tile = shift_window(tile, (window[0].start, window[1].start))
            box = shapely.box(columns.start, rows.start, columns.stop, rows.stop)
            visible = detections[np.sort(tree.query(box))]
            saliency = rasterize_values(visible.polygons, visible.scores, tile)
            saliency[~scene.read_in_aoi(tile)[2]] = np.nan
            yield MapBlock(tile, saliency)
