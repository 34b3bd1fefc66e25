"""Conversion of a network and its parameters to and from a `ModelFile`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pdfnet_jax.config import from_dict, to_dict
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.bands import BandConfig
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.backbones.pretrained import FROM_HUB, WeightsError, load_backbone_params
from pdfnet_jax.models.model_file import ModelFile, Tensors, read_model_file
from pdfnet_jax.models.network import InputScaling, ModelConfig, Network, Params
from pdfnet_jax.models.quantization import dequantize_tensors, quantize_tensors

# These strings are stored in model files.
NETWORK_METHOD = "pdfnet"
_NETWORK_PART = "network"
_BAND_CONFIG_KEY = "sensor"
_CHECKSUM_KEY = "sha256"
_SCALING_FIELD_BY_KEY = {"mean": "mean", "std": "std"}


@dataclass(frozen=True)
class OutputConfig:
    """The `output` config section: how a model file stores its parameters.

    Attributes:
        dtype: The storage type. "int8" quantizes large tensors per output channel.
        changes_only: Whether to omit tensors that equal the backbone's pretrained weights.
    """

    dtype: Literal["float32", "float16", "int8"] = "float32"
    changes_only: bool = False


def serialize_network(
    network: Network,
    params: Params,
    *,
    band_config: BandConfig = BandConfig(),
    dtype: str = "float32",
    pretrained: Tensors | None = None,
    provenance: dict[str, Any] | None = None,
) -> ModelFile:
    """Convert a network and its parameters to the contents of a model file.

    Args:
        network: The model definition.
        params: Its parameters. Entries that `network` does not have are ignored.
        band_config: The band selection and stretch of the training rasters.
        dtype: The storage type: "float32", "float16" or "int8".
        pretrained: The backbone's pretrained weights. Parameters that equal them are omitted, and
            the file stores a reference and a checksum in their place.
        provenance: JSON-serializable metadata about the training run.
    """
    unchanged = {
        name: param
        for name, param in (pretrained or {}).items()
        if np.array_equal(param, params[name])
    }
    changed = {
        name: np.asarray(params[name])
        for name in network.get_param_shapes()
        if name not in unchanged
    }
    if dtype == "int8":
        tensors = quantize_tensors(changed)
    else:
        tensors = {name: changed[name].astype(dtype) for name in sorted(changed)}
    scaling = {key: getattr(network.scaling, name) for key, name in _SCALING_FIELD_BY_KEY.items()}
    base = _serialize_hub_weights(network) | {_CHECKSUM_KEY: _hash_tensors(unchanged)}
    return ModelFile(
        method=NETWORK_METHOD,
        config=to_dict(network.config),
        input_scaling=scaling | {_BAND_CONFIG_KEY: to_dict(band_config)},
        parts={_NETWORK_PART: tensors},
        base={_NETWORK_PART: base} if unchanged else {},
        provenance=provenance or {},
    )


def read_network(path: Path, backbone_weights: str = FROM_HUB) -> tuple[Network, Tensors]:
    """Read the model file at `path`, and apply `deserialize_network`."""
    return deserialize_network(read_model_file(path), str(path), backbone_weights)


def deserialize_network(
    model_file: ModelFile, origin: str, backbone_weights: str = FROM_HUB
) -> tuple[Network, Tensors]:
    """Return the network of `model_file`, and all of its parameters in float32.

    Args:
        model_file: The contents of a model file.
        origin: The file's name in error messages.
        backbone_weights: The source of the pretrained tensors that the file omits: `FROM_HUB`, or
            the path of a safetensors file.

    Raises:
        InputError: If the file is not a valid network.
        WeightsError: If the pretrained weights are unavailable, or fail their checksum.
    """
    if model_file.method == "lowrank":
        raise InputError(f"{origin}: expected a network, such as light, got a low-rank model")
    if model_file.method != NETWORK_METHOD:
        raise InputError(
            f"{origin}: unknown method: expected {NETWORK_METHOD!r}, got {model_file.method!r}; "
            "upgrade pdfnet-jax"
        )
    network = Network(
        from_dict(ModelConfig, model_file.config, origin=origin),
        deserialize_input_scaling(model_file, origin),
    )
    network.warn_if_source_changed(model_file.provenance, origin)
    try:
        params = dequantize_tensors(model_file.parts.get(_NETWORK_PART, {}))
    except ValueError as error:
        raise InputError(f"{origin}: {error}") from error
    if base := model_file.base.get(_NETWORK_PART):
        # A file may only refer to a registered backbone's weights, never to an arbitrary download.
        hub_weights = {key: value for key, value in base.items() if key != _CHECKSUM_KEY}
        if hub_weights != (expected_weights := _serialize_hub_weights(network)):
            raise InputError(
                f"{origin}: unknown backbone weights: expected {expected_weights or 'none'} for "
                f"{network.config.backbone}, got {hub_weights}"
            )
        pretrained = load_backbone_params(network, backbone_weights)
        unchanged = {name: param for name, param in pretrained.items() if name not in params}
        if _hash_tensors(unchanged) != base.get(_CHECKSUM_KEY):
            raise WeightsError(
                f"{origin}: checksum mismatch for the backbone weights {backbone_weights!r}; "
                "pass the file that the model was trained with as"
            )
        params |= unchanged
    _validate_params(params, network.get_param_shapes(), origin)
    return network, params


def deserialize_input_scaling(model_file: ModelFile, origin: str) -> InputScaling:
    """Return the input normalization that the model was trained with."""
    scaling = {
        _SCALING_FIELD_BY_KEY.get(key, key): value
        for key, value in model_file.input_scaling.items()
        if key != _BAND_CONFIG_KEY
    }
    return from_dict(InputScaling, scaling, origin=origin)


def deserialize_band_config(model_file: ModelFile, origin: str) -> BandConfig:
    """Return the band selection and stretch of the rasters that the model was trained on."""
    return from_dict(BandConfig, model_file.input_scaling.get(_BAND_CONFIG_KEY, {}), origin=origin)


def _validate_params(params: Tensors, shapes: dict[str, tuple[int, ...]], origin: str) -> None:
    for name in sorted(shapes.keys() | params.keys()):
        if name not in params:
            raise InputError(f"{origin}: missing tensor {name}, which the config requires")
        if name not in shapes:
            raise InputError(f"{origin}: unexpected tensor {name}, which the config does not use")
        if params[name].shape != shapes[name]:
            raise InputError(
                f"{origin}: invalid tensor {name}: expected shape {shapes[name]}, "
                f"got {params[name].shape}"
            )
        if not np.isfinite(params[name]).all():
            raise InputError(f"{origin}: invalid tensor {name}: contains NaN or infinity")


def _serialize_hub_weights(network: Network) -> dict[str, str]:
    """Return the stored reference to the backbone's pretrained weights, without empty values."""
    if (weights := BACKBONES[network.config.backbone].pretrained) is None:
        return {}
    reference = {
        "repository": weights.repository,
        "revision": weights.revision,
        "rounding": weights.quantization,
    }
    return {key: value for key, value in reference.items() if value}


def _hash_tensors(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    return digest.hexdigest()
