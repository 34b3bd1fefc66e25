"""The public facade over the inference pipeline."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import RGB, SaliencyMap
from pdfnet_jax.geo.bands import BandConfig
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import assemble_blocks, get_full_window
from pdfnet_jax.inference.device_program import DevicePredictor
from pdfnet_jax.inference.jobs import validate_object_filters
from pdfnet_jax.inference.pipeline import (
    ScenePrediction,
    bind_predictor,
    detect_components,
    predict_scene,
)
from pdfnet_jax.inference.planning import ObjectSize, TilingPlan, parse_object_size, plan_tiling
from pdfnet_jax.inference.predictor import EdgeRefiner, LogitsFunction, Predictor
from pdfnet_jax.io.in_memory import is_data_array, to_data_array
from pdfnet_jax.io.readers import AOI, open_scene
from pdfnet_jax.models.network import Network, Params

if TYPE_CHECKING:  # These load GDAL, which is slow and which plain images do not need.
    from pdfnet_jax.detection.table import ObjectTable
    from pdfnet_jax.few_shot.classifier import ObjectClass
    from pdfnet_jax.few_shot.model import FewShotModel

AreaOfInterest = str | os.PathLike | Sequence[int | float]

_apply_network = jax.jit(Network.__call__, static_argnums=0)


@dataclass(frozen=True)
class Detector:
    """A loaded model: it turns an image of any size into a probability map or into objects.

    Attributes:
        logits: Maps uint8 images (batch, size, size, 3) to a square of float32 logits for each.
        size: The model's input size in pixels.
        sensor: The band selection and the stretch of its training rasters.
        window_logits: Replaces `logits` for the windows of a larger scene, if they differ.
        stages: Maps one square image to its intermediate maps by name, if the method has any.
        refine_edges: Refines one image's logits along their edges, at the image's resolution.
        kind: The object classes of an adapted model.
        capacity: The number of images that its accelerators process at once, or 0 on a CPU.
        device_predictor: The compiled program that replaces `logits` and `refine_edges` there.
    """

    logits: LogitsFunction
    size: int
    sensor: BandConfig = BandConfig()
    window_logits: LogitsFunction | None = None
    stages: Callable[[RGB], dict[str, SaliencyMap]] | None = None
    refine_edges: EdgeRefiner | None = None
    kind: "ObjectClass | FewShotModel | None" = None
    capacity: int = 0
    device_predictor: DevicePredictor | None = field(default=None, repr=False)

    def __call__(
        self,
        image: Any,
        *,
        window: int | str | None = None,
        object_size: ObjectSize | None = None,
        bands: Sequence[int] = (),
        aoi: AreaOfInterest | None = None,
    ) -> Any:
        """Predict each pixel's probability of being salient.

        Args:
            image: A path or URL; a list of three, one per band; an open rasterio dataset; a PIL
                image; an array; or an xarray `DataArray` or `Dataset`.
            window: The sliding-window size, in pixels or as in "500m".
            object_size: The length of the only objects to detect, as in "30m-90m", "40m" or, in
                pixels, 80 or (60, 180).
            bands: The 1-based numbers of the red, green and blue bands.
            aoi: The area of interest: a vector file, or a box as (west, south, east, north). The
                result covers only its bounding window.

        Returns:
            A float32 array (height, width) that is 0 on nodata. For an xarray input it is a
            `DataArray`, which is lazy if the input is chunked.

        Raises:
            InputError: If the image cannot be read, or an argument is invalid for it.
        """
        predict = partial(self._predict_scene, window=window, object_size=object_size)
        if is_data_array(image) and image.chunks:
            from pdfnet_jax.inference.dask_array import predict_chunked_array  # Dask is optional.

            plan = partial(plan_scene, self, window=window, object_size=object_size)
            return predict_chunked_array(
                image,
                plan,
                predict,
                bands=tuple(bands),
                band_config=self.sensor,
                aoi=parse_aoi(aoi),
            )
        with self._open_scene(image, bands, aoi) as scene:
            blocks = predict(scene).read_map(get_full_window(scene.shape))
            saliency = assemble_blocks(blocks, scene.shape)
        np.fmax(saliency, 0, out=saliency)
        return (
            to_data_array(image, saliency, scene.aoi_window) if is_data_array(image) else saliency
        )

    def objects(
        self,
        image: Any,
        *,
        window: int | str | None = None,
        object_size: ObjectSize | None = None,
        bands: Sequence[int] = (),
        aoi: AreaOfInterest | None = None,
        threshold: float | None = None,
        min_area: float = 0.0,
    ) -> "ObjectTable":
        """Detect the objects that `pdfnet predict --polygons` writes.

        Args:
            image: As for calling the detector.
            window: As for calling the detector.
            object_size: As for calling the detector.
            bands: As for calling the detector.
            aoi: As for calling the detector.
            threshold: The score that an object must exceed: by default 0.85, or 0.5 for an adapted
                model. With a sliding window and no search it applies to pixels, by default 0.5.
            min_area: Smaller objects are dropped: in square meters on Earth, otherwise in pixels.

        Returns:
            The objects by descending area, in WGS 84 if the image is on Earth.
        """
        from pdfnet_jax.detection.table import build_object_table

        validate_object_filters(threshold, min_area)
        with self._open_scene(image, bands, aoi) as scene:
            read_map, detections = self._predict_scene(
                scene, window, object_size, threshold, needs_detections=True
            )
            if detections is None:
                detections = detect_components(read_map(get_full_window(scene.shape)), threshold)
            scene_name = Path(scene.name).stem
            return build_object_table(detections, scene, scene_name, min_area=min_area).to_wgs84()

    @property
    def predictor(self) -> Predictor:
        """The model alone, as a function from a batch of images to their probability maps."""
        return Predictor(
            self.logits,
            self.size,
            self.window_logits,
            self.refine_edges,
            self.capacity,
            self.device_predictor,
        )

    def _open_scene(
        self, image: Any, bands: Sequence[int], aoi: AreaOfInterest | None
    ) -> AbstractContextManager[Scene]:
        return open_scene(image, bands=tuple(bands), band_config=self.sensor, aoi=parse_aoi(aoi))

    def _predict_scene(
        self,
        scene: Scene,
        window: int | str | None,
        object_size: ObjectSize | None,
        threshold: float | None = None,
        *,
        needs_detections: bool = False,
    ) -> ScenePrediction:
        plan = plan_scene(self, scene, window, object_size, needs_detections=needs_detections)
        predict = bind_predictor(self.predictor, scene, plan)
        return predict_scene(predict, scene, plan, self.kind, threshold)


@dataclass(frozen=True, kw_only=True)
class NetworkDetector(Detector):
    """The detector of a neural network, which `load` returns for all but the low-rank models.

    Attributes:
        network: Its architecture as `network.config`, and its normalization as `network.scaling`.
        params: A flat dict of JAX arrays, by paths such as `head/logits/kernel`. It includes any
            batch statistics. LoRA factors are merged into their kernels.
    """

    network: Network
    params: Params = field(repr=False, compare=False)

    def apply(self, params: Params, pixels: Array | np.ndarray) -> Float[Array, "*batch h w"]:
        """Apply the network as a pure function, for `jax.jit`, `vmap`, `grad` and `jvp`.

        Args:
            params: A dict like `self.params`.
            pixels: RGB from 0 to 255, of shape (batch, size, size, 3) or (size, size, 3).

        Returns:
            One logit per pixel, without test-time augmentation and without edge refinement at the
            image's resolution. The precision is JAX's current one, not the one passed to `load`.

        Raises:
            InputError: If `pixels` has another shape.
        """
        shape, size = np.shape(pixels), self.size
        if shape[-3:] != (size, size, 3):
            raise InputError(f"invalid `pixels`: expected (batch, {size}, {size}, 3), got {shape}")
        images = jnp.asarray(pixels).reshape(-1, size, size, 3)
        return _apply_network(self.network, params, images).reshape(shape[:-1])

    @property
    def module(self) -> nn.Module:
        """The Flax module, which maps `network.scaling(pixels)` to logits."""
        return self.network.module

    @property
    def variables(self) -> dict[str, dict]:
        """`params` as Flax's nested collections, for `module.apply`."""
        return self.network.to_variables(self.params)


def plan_scene(
    detector: Detector,
    scene: Scene,
    window: int | str | None = None,
    object_size: ObjectSize | None = None,
    *,
    needs_detections: bool = False,
) -> TilingPlan:
    """Call `plan_tiling` with the user's arguments, and the model's sizes as the default."""
    sizes = None if object_size is None else parse_object_size(object_size)
    if detector.kind:
        from pdfnet_jax.few_shot.model import FewShotModel  # These load GDAL, which is slow.
        from pdfnet_jax.inference.dense import plan_dense_detection

        if isinstance(detector.kind, FewShotModel):
            return plan_dense_detection(detector.kind, scene, window, sizes)
        sizes = sizes or detector.kind.get_size_range(scene)
    training_window = detector.sensor.window
    return plan_tiling(scene, window, sizes, training_window, needs_detections=needs_detections)


def parse_aoi(aoi: AreaOfInterest | None) -> AOI | None:
    """Return an `aoi` argument as a path or a box of floats."""
    if aoi is None:
        return None
    return Path(aoi) if isinstance(aoi, str | os.PathLike) else tuple(map(float, aoi))
