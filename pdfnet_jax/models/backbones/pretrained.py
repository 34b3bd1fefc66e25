"""Pretrained backbone weights: from the Hugging Face Hub, the package, or a local file."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pdfnet_jax.errors import InputError
from pdfnet_jax.models.backbones import BACKBONES, TIMM_PREFIX, HubWeights
from pdfnet_jax.models.backbones.dinov2 import ADAPTER_MARKER
from pdfnet_jax.models.model_file import Tensors, read_tensors
from pdfnet_jax.models.network import InputScaling, Network
from pdfnet_jax.models.quantization import dequantize_tensors, quantize_tensors
from pdfnet_jax.models.weights import HUB_FILENAME, WEIGHTS_DIRECTORY

FROM_HUB = "pretrained"
_CONFIG_FILENAME = "config.json"
_PYTORCH_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


class WeightsError(InputError):
    """The required pretrained weights are unavailable, and a local file could supply them.

    `args[0]` is the message without its last word, the parameter `backbone_weights`. A caller with
    another parameter for that file can append its name instead.
    """

    def __str__(self) -> str:
        return f"{self.args[0]} `backbone_weights`"


def load_backbone_params(network: Network, backbone_weights: str = FROM_HUB) -> Tensors:
    """Load the pretrained parameters of the backbone of `network`, in float32.

    Args:
        network: The model definition.
        backbone_weights: `FROM_HUB`, the path of a safetensors file in the Hub's PyTorch layout, or
            "random", for which the result is empty.

    Raises:
        InputError: If the backbone has no pretrained weights, or the file does not match it.
        WeightsError: If the download fails.
    """
    weights = BACKBONES[network.config.backbone].pretrained
    if backbone_weights == "random":
        return {}
    if backbone_weights != FROM_HUB:
        path = Path(backbone_weights).expanduser()
    elif weights is None:
        raise InputError(
            f"invalid `backbone_weights`: expected a file or 'random', got {FROM_HUB!r}; "
            f"{network.config.backbone} has no pretrained weights"
        )
    elif weights.quantization and get_shipped_path(weights).exists():
        return dequantize_tensors(read_tensors(get_shipped_path(weights))[0])
    else:
        path = download_weights(weights)
    params = read_backbone(path, network.get_param_shapes())
    if weights and weights.quantization:
        return dequantize_tensors(quantize_tensors(params))
    return params


def load_input_scaling(backbone: str, backbone_weights: str = FROM_HUB) -> InputScaling:
    """Return the normalization with which a backbone was pretrained.

    For a timm repository it is in config.json: on the Hub, or beside the file `backbone_weights`.
    Without that, and for all other backbones, it is ImageNet's.
    """
    if not backbone.startswith(TIMM_PREFIX) or backbone_weights == "random":
        return InputScaling()
    if backbone_weights == FROM_HUB:
        path = download_weights(HubWeights(backbone, "main"), _CONFIG_FILENAME)
    else:
        path = Path(backbone_weights).expanduser().with_name(_CONFIG_FILENAME)
    if not path.exists():
        return InputScaling()
    try:
        statistics = json.loads(path.read_bytes())["pretrained_cfg"]
        return InputScaling(tuple(statistics["mean"]), tuple(statistics["std"]))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: expected timm's pretrained_cfg with mean and std") from error


def get_shipped_path(weights: HubWeights) -> Path:
    """Return the path of the package's quantized, Flax-layout copy. It may not exist."""
    return WEIGHTS_DIRECTORY / f"{weights.repository.rpartition('/')[2]}.safetensors"


def download_weights(weights: HubWeights, filename: str = HUB_FILENAME) -> Path:
    """Download a file of `weights` to the Hugging Face cache if needed, and return its path.

    Raises:
        WeightsError: If the download fails.
    """
    from huggingface_hub import hf_hub_download  # It is slow to import, and rarely needed.

    try:
        return Path(hf_hub_download(weights.repository, filename, revision=weights.revision))
    except Exception as error:  # Its errors have no common base class, and vary by HTTP client.
        url = f"https://huggingface.co/{weights.repository}/resolve/{weights.revision}"
        raise WeightsError(
            f"{weights.repository}: download failed ({type(error).__name__}); download "
            f"{url}/{HUB_FILENAME} manually, and pass its path as"
        ) from error


def read_backbone(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Read pretrained backbone parameters, and convert them from PyTorch's layout to Flax's.

    Args:
        path: A safetensors file with the tensor names of timm or Transformers.
        shapes: The network's tensor shapes, by name. Those under `backbone/` are read. Only those
            that contain `ADAPTER_MARKER` may be absent from the file, as new layers are.

    Raises:
        InputError: If a tensor is missing or has the wrong size.
    """
    pytorch_names = {name: to_pytorch_name(name) for name in shapes if name.startswith("backbone/")}
    tensors, _ = read_tensors(path, tuple(pytorch_names.values()))
    params = {}
    for name, pytorch_name in pytorch_names.items():
        if (tensor := tensors.get(pytorch_name)) is None:
            if ADAPTER_MARKER in name:
                continue
            raise InputError(f"{path}: invalid backbone weights: missing tensor {pytorch_name}")
        if tensor.size != np.prod(shapes[name]):
            raise InputError(
                f"{path}: invalid backbone weights: expected {np.prod(shapes[name])} elements in "
                f"tensor {pytorch_name}, got {tensor.size}"
            )
        if name.endswith("/kernel"):
            # OIHW to HWIO. The reshape then flattens a patch convolution to a 1 x 1 kernel.
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        params[name] = np.ascontiguousarray(tensor.reshape(shapes[name]), np.float32)
    return params


def to_pytorch_name(name: str) -> str:
    """Convert a tensor name under `backbone/` to its name in timm or Transformers."""
    _, *module_names, leaf_name = name.split("/")
    return ".".join([*module_names, _PYTORCH_LEAF_NAMES.get(leaf_name, leaf_name)])
