"""Model complexity: parameter count, FLOPs, and throughput on this machine."""

import statistics
import timeit
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np

from pdfnet_jax import ops
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.inference.detector import Detector
from pdfnet_jax.inference.loading import load_detector
from pdfnet_jax.lowrank.model import LOWRANK_METHOD, deserialize_lowrank
from pdfnet_jax.models.backbones.pretrained import FROM_HUB
from pdfnet_jax.models.model_file import read_model_file
from pdfnet_jax.models.network import Network
from pdfnet_jax.models.serialization import deserialize_network

_TIMED_CALL_COUNT = 11


def measure_complexity(path: Path, metric_names: Collection[str]) -> dict[str, float]:
    """Measure the complexity of the model in a model file.

    Args:
        path: The model file.
        metric_names: Any of "parameters" (millions), "flops" (billions per image) and "speed"
            (images per second).

    Returns:
        The requested metrics. A low-rank model iterates to convergence, so it has no "flops".
    """
    file = read_model_file(path)
    if file.method == LOWRANK_METHOD:
        metrics = {"parameters": deserialize_lowrank(file, str(path)).count_parameters() / 1e6}
    else:
        network, _ = deserialize_network(file, str(path))
        metrics = {
            "parameters": network.count_parameters() / 1e6,
            "flops": count_flops(network) / 1e9,
        }
    if "speed" in metric_names:
        metrics["speed"] = _measure_throughput(load_detector(path, FROM_HUB))
    return {name: metrics[name] for name in metric_names if name in metrics}


def count_flops(network: Network) -> float:
    """Return XLA's FLOP count for one image, with reference ops. A multiply-add counts as two."""
    params = {
        name: jax.ShapeDtypeStruct(shape, np.float32)
        for name, shape in network.get_param_shapes().items()
    }
    images = jax.ShapeDtypeStruct((1, network.config.size, network.config.size, 3), np.uint8)
    with ops.use_reference_ops():
        # A new function object prevents the reuse of a cached trace of the optimized ops.
        traced = jax.jit(lambda *inputs: network(*inputs)).trace(params, images)
    return traced.lower().cost_analysis()["flops"]


def _measure_throughput(detector: Detector) -> float:
    """Return the median images per second at batch size 1, excluding the call that compiles."""
    image, _ = draw_scene(0, (detector.size, detector.size))
    _, *durations = timeit.repeat(lambda: detector(image), number=1, repeat=1 + _TIMED_CALL_COUNT)
    return 1 / statistics.median(durations)
