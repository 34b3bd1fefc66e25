"""The pipeline for one scene: from a plan and a window predictor to a map and detections.

Detections need GDAL and SciPy, which are slow to import and which the map of a plain image does
not need. So this module imports them on first use.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import MapBlock, Window
from pdfnet_jax.inference.planning import DensePlan, TilingPlan
from pdfnet_jax.inference.predictor import Predictor
from pdfnet_jax.inference.sliding_window import PredictWindows, blend_windows, predict_windows

if TYPE_CHECKING:
    from pdfnet_jax.detection.detections import Detections
    from pdfnet_jax.few_shot.classifier import ObjectClass
    from pdfnet_jax.few_shot.model import FewShotModel

MapReader = Callable[[Window], Iterator[MapBlock]]
"""Yields the blocks of one window of a scene's map."""

_DEFAULT_MAP_THRESHOLD = 0.5
_MIN_COMPONENT_PIXELS = 4  # Smaller components of a map are noise around the threshold.


class ScenePrediction(NamedTuple):
    """A scene's map, which is computed as it is read, and the detections of any search."""

    read_map: MapReader
    detections: "Detections | None" = None


def bind_predictor(predictor: Predictor, scene: Scene, plan: TilingPlan) -> PredictWindows:
    """Return the function that predicts windows of `scene` in this process."""
    if isinstance(plan, DensePlan):
        from pdfnet_jax.inference.dense import detect_in_windows

        return partial(detect_in_windows, predictor, scene, plan)
    return partial(predict_windows, predictor, scene, skip_uniform=bool(plan.sizes))


def predict_scene(
    predict: PredictWindows,
    scene: Scene,
    plan: TilingPlan,
    object_class: "ObjectClass | FewShotModel | None" = None,
    threshold: float | None = None,
) -> ScenePrediction:
    """Run the search, if `plan` has one. The map is then rasterized from its detections.

    Args:
        predict: Predicts windows of `scene`.
        scene: The scene.
        plan: Its tiling plan.
        object_class: The classes of an adapted model.
        threshold: The search's score threshold, in place of the default.
    """
    if not plan.sizes:
        return ScenePrediction(partial(_read_blended_map, predict, scene, plan))
    from pdfnet_jax.detection.polygonize import rasterize_detections
    from pdfnet_jax.few_shot.model import FewShotModel
    from pdfnet_jax.inference.dense import detect_objects
    from pdfnet_jax.inference.multiscale import search_objects

    if isinstance(object_class, FewShotModel):
        assert isinstance(plan, DensePlan)
        detections = detect_objects(predict, scene, plan, threshold)
    else:
        detections = search_objects(predict, scene, plan, object_class, threshold)
    return ScenePrediction(partial(rasterize_detections, detections, scene), detections)


def detect_components(blocks: Iterable[MapBlock], threshold: float | None = None) -> "Detections":
    """Return the connected components above `threshold`, for a map that no search has made."""
    import shapely

    from pdfnet_jax.detection.polygonize import polygonize_blocks

    components = polygonize_blocks(
        blocks, _DEFAULT_MAP_THRESHOLD if threshold is None else threshold
    )
    return components[shapely.area(components.polygons) >= _MIN_COMPONENT_PIXELS]


def _read_blended_map(
    predict: PredictWindows, scene: Scene, plan: TilingPlan, window: Window
) -> Iterator[MapBlock]:
    (window_size,) = plan.window_sizes
    with scene.cache_rows(window_size):
        yield from blend_windows(predict, scene.shape, window_size, plan.overlap, window)
