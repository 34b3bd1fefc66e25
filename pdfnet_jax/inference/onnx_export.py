"""ONNX export of a network, traced from its Flax modules."""

from pathlib import Path

import jax
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.errors import InputError
from pdfnet_jax.inference.loading import FEW_SHOT_PART, OBJECT_CLASS_PART
from pdfnet_jax.models.layers import merge_lora
from pdfnet_jax.models.model_file import read_model_file
from pdfnet_jax.models.network import Network, Params
from pdfnet_jax.models.serialization import deserialize_network

OPSET = 21  # Pinned, so that a newer converter does not exclude the runtimes that users have.


def export_model_file(path: Path, backbone_weights: str) -> bytes:
    """Return `export_onnx` of the network in a model file, which must be the whole model."""
    model_file = read_model_file(path)
    if model_file.parts.keys() & {OBJECT_CLASS_PART, FEW_SHOT_PART}:
        raise InputError(
            f"{path}: cannot export an adapted model: its object detector is not "
            "part of the network; export the model that it was adapted from"
        )
    return export_onnx(*deserialize_network(model_file, str(path), backbone_weights))


def export_onnx(network: Network, params: Params) -> bytes:
    """Return a graph from RGB `pixels` in [0, 255] to `saliency` and `logits`, for any batch."""
    try:
        from jax2onnx import to_onnx
    except ImportError as error:
        raise InputError(
            f'export requires the onnx extra ({error}); in a checkout, run pip install ".[onnx]"'
        ) from error
    params = jax.device_put(merge_lora(params))

    def compute_outputs(pixels: Float[Array, "b s s 3"]) -> tuple[Array, Array]:
        logits = network(params, pixels)
        return jax.nn.sigmoid(logits), logits

    size = network.config.size
    with ops.use_reference_ops():
        model = to_onnx(
            compute_outputs,
            [("batch", size, size, 3)],
            model_name="pdfnet",
            opset=OPSET,
            input_names=["pixels"],
            output_names=["saliency", "logits"],
        )
    return model.SerializeToString()
