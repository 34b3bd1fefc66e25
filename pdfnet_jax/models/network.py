"""The model config, and the network as a pure function of flat parameters and pixels."""

import functools
import logging
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Real

from pdfnet_jax.config import Count, PositiveCount
from pdfnet_jax.models import trace_cache
from pdfnet_jax.models.architectures import ARCHITECTURES
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.fcn import FCN
from pdfnet_jax.models.heads import HEADS
from pdfnet_jax.models.layers import FeatureMap
from pdfnet_jax.models.layout import (
    BATCH_STATS,
    ParamLayout,
    flatten_collection,
    initialize_variables,
    trace_layout,
)
from pdfnet_jax.models.outputs import AuxiliaryOutput, split_outputs
from pdfnet_jax.models.pdfnet import ParallelPath, PDFNet
from pdfnet_jax.models.refiner import Refiner
from pdfnet_jax.models.registry import Registry, find_changed_sources, select_source_hashes

logger = logging.getLogger(__name__)

Params = Mapping[str, jax.Array | np.ndarray]
"""Parameters and batch statistics by tensor name, such as `paths_0/unit1/conv1/kernel`."""


@dataclass(frozen=True)
class ModelConfig:
    """The `model` config section: a network's architecture. The defaults are the paper's PDF-Net.

    The field names are public config keys, and model files store them.
    """

    architecture: str = "pdfnet"
    size: PositiveCount = 128
    overview_size: Count = 0
    backbone: str = "vgg16"
    path_widths: tuple[PositiveCount, ...] = (256, 256, 256, 256, 256)
    compression_kernel: Literal[1, 3] = 3
    normalize_features: bool = False
    attention_paths: Count = 0
    head: str = "fusion"
    head_width: PositiveCount = 512
    dense_connections: bool = True
    dense_units: Literal[1, 2] = 2
    cross_path_connections: bool = True
    down_up: bool = True
    refiner_widths: tuple[PositiveCount, ...] = ()
    refiner_resolution: Literal["network", "image"] = "network"
    fcn_stride: Literal[8, 16, 32] = 8

    def __post_init__(self) -> None:
        ARCHITECTURES.validate_name(self.architecture)
        BACKBONES.validate_name(self.backbone)
        HEADS.validate_name(self.head)
        strides = BACKBONES[self.backbone].strides

        def build_error(key: str, expected: str) -> ValueError:
            return ValueError(f"invalid model.{key}: expected {expected}, got {getattr(self, key)}")

        if self.architecture == "fcn" and self.fcn_stride not in strides:
            raise build_error("fcn_stride", f"one of {strides} for {self.backbone}")
        if self.architecture != "pdfnet":
            for key in ("attention_paths", "refiner_widths", "overview_size"):
                if getattr(self, key):
                    raise build_error(key, f"none for model.architecture = {self.architecture}")
        elif len(self.path_widths) != len(strides):
            raise build_error("path_widths", f"{len(strides)} widths for {self.backbone}")
        if self.attention_paths > len(strides):
            raise build_error("attention_paths", f"<= {len(strides)} for {self.backbone}")
        for key in ("size", "overview_size"):
            if self.has_backbone and getattr(self, key) % strides[-1]:
                raise build_error(key, f"a multiple of {strides[-1]} for {self.backbone}")
        if self.size % self.refiner_stride and not self.has_image_refiner:
            raise build_error(
                "size", f"a multiple of {self.refiner_stride} for these model.refiner_widths"
            )

    @property
    def has_backbone(self) -> bool:
        """Whether the architecture uses the encoder that `backbone` names."""
        module = ARCHITECTURES[self.architecture]
        return module is None or getattr(module, "backbone", True) is None

    @property
    def refiner_stride(self) -> int:
        """The stride of the refiner's coarsest feature map, or 1 without a refiner."""
        return 2 ** len(self.refiner_widths)

    @property
    def has_image_refiner(self) -> bool:
        """Whether the refiner runs as a separate stage, at each image's original resolution."""
        return bool(self.refiner_widths) and self.refiner_resolution == "image"


@dataclass(frozen=True)
class InputScaling:
    """Per-channel input normalization. The defaults are the ImageNet statistics."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    def __call__(self, pixels: Real[Array, "b h w 3"]) -> Float[Array, "b h w 3"]:
        """Return (pixels / 255 - mean) / std."""
        mean, std = (jnp.array(values, ndmin=4) for values in (self.mean, self.std))
        return (pixels / 255 - mean) / std


class ForwardOutput(NamedTuple):
    """The result of a forward pass.

    Attributes:
        logits: The saliency logits.
        features: The backbone's feature maps, finest first.
        statistics: The updated batch statistics, if the pass updates them.
        auxiliary_outputs: The other named outputs of the model or its head.
        losses: The mean of each loss that a module sows in a training pass, by its path.
    """

    logits: Float[Array, "b h w"]
    features: list[FeatureMap]
    statistics: dict[str, Array]
    auxiliary_outputs: dict[str, AuxiliaryOutput]
    losses: dict[str, Array]


@dataclass(frozen=True)
class Network:
    """A model definition without parameters. It is hashable, so it can be a static `jit` argument.

    Its methods take `pixels` as RGB values in [0, 255], and normalize them with `scaling`.
    """

    config: ModelConfig
    scaling: InputScaling = InputScaling()

    @property
    def module(self) -> nn.Module:
        """The Flax module, without a refiner that runs at image resolution."""
        return self._build_module(include_refiner=not self.config.has_image_refiner)

    def _build_module(self, *, include_refiner: bool) -> nn.Module:
        config = self.config
        backbone = BACKBONES[config.backbone].module
        if (module := ARCHITECTURES[config.architecture]) is not None:
            return module.clone(backbone=backbone) if config.has_backbone else module
        if config.architecture == "fcn":
            return FCN(backbone, config.fcn_stride, config.normalize_features)
        paths = [
            ParallelPath(
                width,
                compression_kernel=config.compression_kernel,
                dense_connections=config.dense_connections,
                use_first_unit=config.dense_units == 2,
                normalize_input=config.normalize_features,
                use_attention=index >= len(config.path_widths) - config.attention_paths,
            )
            for index, width in enumerate(config.path_widths)
        ]
        has_refiner = include_refiner and bool(config.refiner_widths)
        return PDFNet(
            backbone,
            paths,
            HEADS[config.head](config.head_width),
            cross_path_connections=config.cross_path_connections,
            down_up=config.down_up,
            refiner=Refiner(config.refiner_widths) if has_refiner else None,
            overview_size=config.overview_size,
        )

    def __call__(self, params: Params, pixels: Real[Array, "b h w 3"]) -> Float[Array, "b h w"]:
        """Return the logits in inference mode."""
        return self.forward(params, pixels).logits

    def compute_logits_and_features(
        self, params: Params, pixels: Real[Array, "b h w 3"]
    ) -> tuple[Float[Array, "b h w"], list[FeatureMap]]:
        """Return the logits and the backbone's feature maps in inference mode."""
        return self.forward(params, pixels)[:2]

    def forward(
        self,
        params: Params,
        pixels: Real[Array, "b h w 3"],
        key: Array | None = None,
        *,
        update_statistics: bool = False,
    ) -> ForwardOutput:
        """Run a forward pass.

        Args:
            params: The parameters and batch statistics.
            pixels: A batch of RGB images.
            key: The PRNG key of a training pass, which supplies every RNG stream and collects the
                sown losses. With None, there are no streams, so dropout is disabled.
            update_statistics: Whether batch normalization uses this batch's statistics, and
                updates its running averages.
        """
        tree = unflatten_dict(dict(params), sep="/")
        rngs, loss_collections = {}, []
        if key is not None:
            layout = self.get_layout()
            rngs = {stream: _derive_stream_key(key, stream) for stream in layout.rng_streams}
            loss_collections = list(layout.loss_collections)
        outputs, mutated = self.module.apply(
            # One tree serves as both collections, because layers look up their variables by name.
            {"params": tree, BATCH_STATS: tree},
            self.scaling(pixels),
            rngs=rngs,
            mutable=[BATCH_STATS, *loss_collections] if update_statistics else loss_collections,
            capture_intermediates=lambda module, _: module.name == "backbone",
        )
        logits, auxiliary_outputs = split_outputs(outputs, pixels.shape[:3], "model.architecture")
        features = []
        if self.config.has_backbone:
            features = list(mutated["intermediates"]["backbone"]["__call__"][0])
        updated = flatten_collection(mutated, BATCH_STATS)
        statistics = {name: updated[name] for name in updated and self.get_layout().statistics}
        losses = {
            name: sum(map(jnp.mean, jax.tree.leaves(values)), jnp.zeros(()))
            for name, values in flatten_dict(
                {collection: mutated.get(collection, {}) for collection in loss_collections},
                sep="/",
            ).items()
        }
        return ForwardOutput(logits, features, statistics, auxiliary_outputs, losses)

    def refine_logits(
        self, params: Params, pixels: Real[Array, "b h w 3"], coarse_logits: Float[Array, "b h w"]
    ) -> Float[Array, "b h w"]:
        """Apply only the refiner to `coarse_logits`, the output of the rest of the network."""
        variables = {"params": unflatten_dict(dict(params), sep="/")}
        module = self._build_module(include_refiner=True).bind(variables)
        return module.refiner(self.scaling(pixels), coarse_logits)

    def to_variables(self, params: Params) -> dict[str, dict]:
        """Convert flat `params` to the nested Flax collections that `module.apply` takes."""
        statistic_names = self.get_layout().statistics
        flat_variables = {
            f"{BATCH_STATS if name in statistic_names else 'params'}/{name}": param
            for name, param in params.items()
        }
        return unflatten_dict(flat_variables, sep="/")

    def init(self, key: Array) -> dict[str, jax.Array]:
        """Return randomly initialized parameters, with the initial batch statistics."""
        module = self._build_module(include_refiner=True)
        variables = initialize_variables(module, self.config.size, {"params": key})
        return flatten_collection(variables, "params") | flatten_collection(variables, BATCH_STATS)

    def get_trace_directory(self) -> Path | None:
        """Return the directory of the trace cache, or None if this network must not be cached.

        The cache key does not cover the source code of custom components.
        """
        return None if self.get_source_hashes() else trace_cache.get_trace_cache_directory()

    def get_source_hashes(self) -> dict[str, str]:
        """Return the source hash of each custom component that the network uses, by config key."""
        config = self.config
        selections: dict[str, tuple[Registry, str]] = {
            "model.architecture": (ARCHITECTURES, config.architecture)
        }
        if config.has_backbone:
            selections["model.backbone"] = BACKBONES, config.backbone
        if config.architecture == "pdfnet":
            selections["model.head"] = HEADS, config.head
        return select_source_hashes(selections)

    def warn_if_source_changed(self, provenance: Mapping[str, Any], origin: str) -> None:
        """Warn if the model file `origin` was trained with other code for a custom component."""
        if keys := find_changed_sources(provenance, self.get_source_hashes()):
            logger.warning(
                f"{origin}: the source code of {' and '.join(keys)} has changed since this model "
                "was trained, so its predictions may be wrong"
            )

    def get_layout(self) -> ParamLayout:
        """Return the structure of the parameters, without allocating them."""
        return _load_layout(self, Registry.replacement_count)

    def get_param_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter and batch statistic, by tensor name."""
        return self.get_layout().shapes

    def count_parameters(self) -> int:
        """Count the scalar parameters, excluding batch statistics."""
        shapes, statistic_names, *_ = self.get_layout()
        return sum(math.prod(shapes[name]) for name in shapes.keys() - statistic_names)


@functools.lru_cache(maxsize=16)
def _load_layout(network: Network, replacement_count: int) -> ParamLayout:
    """Load or trace the layout. `replacement_count` only invalidates the LRU cache."""
    if not (cache_directory := network.get_trace_directory()):
        return _trace_layout(network)
    serialized = trace_cache.load_or_trace(
        lambda: msgspec.json.encode(_trace_layout(network)), cache_directory, network
    )
    return msgspec.json.decode(serialized, type=ParamLayout)


def _trace_layout(network: Network) -> ParamLayout:
    return trace_layout(network._build_module(include_refiner=True), network.config.size)


def _derive_stream_key(key: Array, stream: str) -> Array:
    # Stored runs drew their dropout masks from `key` itself.
    return key if stream == "dropout" else jax.random.fold_in(key, zlib.crc32(stream.encode()))
