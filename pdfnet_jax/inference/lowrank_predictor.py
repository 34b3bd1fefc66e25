"""The predictor of the low-rank method."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, Float, UInt8

from pdfnet_jax.batching import DeviceBatcher
from pdfnet_jax.inference.predictor import ImageBatch, Predictor
from pdfnet_jax.lowrank.model import LowRankModel
from pdfnet_jax.lowrank.pipeline import (
    STAGES,
    LowRankConfig,
    LowRankResult,
    LowRankWeights,
    compute_saliency,
)
from pdfnet_jax.models.network import Network

_MAX_LOGIT = 20


def build_lowrank_predictor(model: LowRankModel) -> Predictor:
    """Return the predictor of `model`. For the windows of a scene it has no center prior."""
    config, weights = model.config, _upload_weights(model)
    overrides: dict = {
        key: "none" for key in ("prior", "spatial") if getattr(config, key) == "centre"
    }
    # The method's loops depend on the data, so each device takes one image at a time.
    logits, window_logits = (
        DeviceBatcher(partial(_compute_logits, variant, model.network), weights, max_batch_size=1)
        for variant in (config, replace(config, **overrides))
    )
    return Predictor(logits, model.size, window_logits, capacity=logits.capacity)


def run_lowrank(model: LowRankModel, images: ImageBatch) -> LowRankResult:
    """Return the method's full result for each of `images`, which have the model's size."""
    return _run_batch(model.config, model.network, _upload_weights(model), images)[1]


def compute_stage_maps(
    model: LowRankModel, image: UInt8[np.ndarray, "s s 3"]
) -> dict[str, np.ndarray]:
    """Return the map of each stage by name, and the final one as "result"."""
    result = jax.device_get(run_lowrank(model, image[None]))
    return {name: result.stages[name][0] for name in STAGES} | {"result": result.saliency[0]}


def _compute_logits(
    config: LowRankConfig,
    network: Network | None,
    weights: LowRankWeights,
    images: UInt8[Array | np.ndarray, "b s s 3"],
) -> Float[Array, "b t t"]:
    return _run_batch(config, network, weights, images)[0]


def _upload_weights(model: LowRankModel) -> LowRankWeights:
    return jax.device_put(LowRankWeights(jnp.array(model.transform), model.params))


@partial(jax.jit, static_argnums=(0, 1))
def _run_batch(
    config: LowRankConfig,
    network: Network | None,
    weights: LowRankWeights,
    images: UInt8[Array, "b s s 3"],
) -> tuple[Float[Array, "b t t"], LowRankResult]:
    """Map sequentially, because under `vmap` each loop would run as long as the slowest image's."""
    result = jax.lax.map(partial(compute_saliency, config, network, weights), images)
    return logit(result.saliency.clip(0, 1)).clip(-_MAX_LOGIT, _MAX_LOGIT), result
