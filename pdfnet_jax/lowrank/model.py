"""A low-rank model (config, feature transform and FCN), and its model file format."""

import operator
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

import numpy as np

from pdfnet_jax.config import (
    PRESET_DIRECTORY,
    from_dict,
    parse_overrides,
    read_config_chain,
    to_dict,
)
from pdfnet_jax.errors import InputError
from pdfnet_jax.lowrank.features import FEATURE_COUNT
from pdfnet_jax.lowrank.pipeline import LowRankConfig
from pdfnet_jax.models.backbones.pretrained import FROM_HUB
from pdfnet_jax.models.model_file import ModelFile, Tensors, read_model_file
from pdfnet_jax.models.network import Network
from pdfnet_jax.models.serialization import NETWORK_METHOD, deserialize_network

# Model files store these strings.
LOWRANK_METHOD = "lowrank"
_LOWRANK_CONFIG_KEY = "lowrank"
_FCN_CONFIG_KEY = "network"
_TRANSFORM_PART = "transform"
_TRANSFORM_TENSOR = "t"


@dataclass(frozen=True)
class LowRankModel:
    """The config and the learned parameters of the low-rank method.

    Attributes:
        config: The hyperparameters.
        transform: The feature transform T. The default is the identity.
        network: The FCN, if `config.needs_network`.
        params: The parameters of the FCN.
    """

    config: LowRankConfig
    transform: np.ndarray = field(default_factory=lambda: np.eye(FEATURE_COUNT, dtype=np.float32))
    network: Network | None = None
    params: Tensors = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The input size in pixels."""
        return self.network.config.size if self.network else self.config.size

    @property
    def has_learned_transform(self) -> bool:
        """Whether T differs from the identity."""
        return not np.array_equal(self.transform, np.eye(FEATURE_COUNT))

    def count_parameters(self) -> int:
        """Count the parameters of the FCN, and those of T if it was learned."""
        transform_size = FEATURE_COUNT**2 if self.has_learned_transform else 0
        return sum(param.size for param in self.params.values()) + transform_size


def load_lowrank_config(name: str, overrides: list[str]) -> LowRankConfig:
    """Load the preset or TOML file `name`, and apply each `KEY=VALUE` in `overrides`."""
    config_dicts = read_config_chain(name, preset_directory=PRESET_DIRECTORY / "lowrank")
    config_dicts.append(parse_overrides(LowRankConfig, overrides))
    return from_dict(LowRankConfig, reduce(operator.or_, config_dicts), origin=name)


def serialize_lowrank(
    config: LowRankConfig, transform: np.ndarray | None, fcn: ModelFile | None
) -> ModelFile:
    """Build the model file of a low-rank model.

    Args:
        config: The hyperparameters.
        transform: The feature transform T, or None for the identity.
        fcn: The FCN's model file. Its tensors, input scaling and provenance are copied unchanged.

    Raises:
        InputError: If `fcn` is missing although `config` needs it, or the reverse.
    """
    if config.needs_network != bool(fcn):
        requirement = "required" if config.needs_network else "not used"
        raise InputError(
            f"`fcn` is {requirement} with prior = {config.prior!r} "
            f"and features = {config.features!r}"
        )
    base = fcn or ModelFile(LOWRANK_METHOD, {})
    fcn_config = {_FCN_CONFIG_KEY: fcn.config} if fcn else {}
    transform_part = {} if transform is None else {_TRANSFORM_PART: {_TRANSFORM_TENSOR: transform}}
    return replace(
        base,
        method=LOWRANK_METHOD,
        config={_LOWRANK_CONFIG_KEY: to_dict(config)} | fcn_config,
        parts=base.parts | transform_part,
    )


def deserialize_lowrank(
    model_file: ModelFile, origin: str, backbone_weights: str = FROM_HUB
) -> LowRankModel:
    """Build the low-rank model that a model file describes.

    Args:
        model_file: The contents of the file.
        origin: The file's name in error messages.
        backbone_weights: The source of the FCN's pretrained backbone, if the file omits it.

    Raises:
        InputError: If the file is not a valid low-rank model.
    """
    if model_file.method != LOWRANK_METHOD:
        raise InputError(f"{origin}: expected a low-rank model, got method {model_file.method!r}")
    if not isinstance(config_dict := model_file.config.get(_LOWRANK_CONFIG_KEY), dict):
        raise InputError(f"{origin}: invalid low-rank model: its config is missing")
    model = LowRankModel(from_dict(LowRankConfig, config_dict, origin=origin))
    if _TRANSFORM_PART in model_file.parts:
        transform = model_file.parts[_TRANSFORM_PART].get(_TRANSFORM_TENSOR)
        model = replace(model, transform=_validate_transform(transform, origin))
    if not model.config.needs_network:
        return model
    network, params = deserialize_network(_extract_fcn(model_file), origin, backbone_weights)
    return replace(model, network=network, params=params)


def read_fcn(path: Path) -> ModelFile:
    """Read a network's model file, or extract the FCN from a low-rank model's file."""
    model_file = read_model_file(path)
    if model_file.method != LOWRANK_METHOD:
        return model_file
    if _FCN_CONFIG_KEY not in model_file.config:
        raise InputError(f"{path}: expected a model with an FCN, got a low-rank model without one")
    return _extract_fcn(model_file)


def read_transform(path: Path) -> np.ndarray:
    """Read the feature transform T from a .npy file, as float32."""
    try:
        transform = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path}: expected a complete .npy file of a numeric array") from error
    return _validate_transform(transform, str(path))


def _extract_fcn(model_file: ModelFile) -> ModelFile:
    return replace(
        model_file,
        method=NETWORK_METHOD,
        config=model_file.config.get(_FCN_CONFIG_KEY, {}),
        parts={name: part for name, part in model_file.parts.items() if name != _TRANSFORM_PART},
    )


def _validate_transform(transform: object, origin: str) -> np.ndarray:
    """Return `transform` as float32, or raise an `InputError` that names `origin`."""
    if not isinstance(transform, np.ndarray):
        actual = "no array"
    elif transform.shape != (FEATURE_COUNT, FEATURE_COUNT):
        actual = f"shape {transform.shape}"
    elif transform.dtype.kind not in "fiu":
        actual = f"dtype {transform.dtype}"
    elif not np.isfinite(transform).all():
        actual = "NaN or infinity"
    else:
        return transform.astype(np.float32)
    raise InputError(
        f"{origin}: invalid transform: expected {FEATURE_COUNT} x {FEATURE_COUNT} finite numbers, "
        f"got {actual}"
    )
