"""Recipes: one config, or a sequence of stages that each start from the previous stage's model.

Config files and overrides apply in order, and later values take precedence. A top-level key applies
to every stage, and a key under `stages.NAME` only to that stage.
"""

import itertools
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib.metadata import version
from typing import Any

import numpy as np
import tomli_w
from flax.traverse_util import flatten_dict, unflatten_dict

from pdfnet_jax.config import (
    ConfigDict,
    flatten_keys,
    from_dict,
    parse_overrides,
    read_config_chain,
    to_dict,
    validate_keys,
)
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.buckets import BucketMirror, is_remote
from pdfnet_jax.models.model_file import read_model_file
from pdfnet_jax.models.serialization import NETWORK_METHOD
from pdfnet_jax.models.weights import resolve_model_path
from pdfnet_jax.train.run_config import Config

Recipe = dict[str, Config]
"""The stages by name, in order. A config without stages has the single key `UNNAMED_STAGE`."""

UNNAMED_STAGE = ""
MODEL_FILENAME = "model.safetensors"

_PROVENANCE_KEY = "provenance"
_GENERATOR = "pdfnet-jax"
# Earlier releases marked a generated recipe with this first line. It is read, but never written.
_LEGACY_HEADER = b"# The recipe of this folder's stages, as pdfnet train wrote it.\n"


def load_recipe(
    source: str | os.PathLike | Mapping[str, Any], overrides: Sequence[str] = ()
) -> Recipe:
    """Load a recipe from a preset, a TOML file or a dict.

    Args:
        source: A preset name, a file path, or a dict with a file's content. Keys may be dotted.
        overrides: `KEY=VALUE` strings, which take precedence over `source`.

    Raises:
        InputError: If any stage has an unknown key or an invalid value.
    """
    if isinstance(source, Mapping):
        origin, chain = "config", _resolve_dict_chain(source)
    else:
        chain = _read_file_chain(origin := os.fspath(source))
    chain = list(map(_strip_provenance, chain))
    flat_chain = [*map(flatten_keys, chain), parse_overrides(Config, overrides)]
    stage_order = _resolve_stage_order(chain, flat_chain, origin=origin)
    stages = {
        stage: _merge_stage_values(stage, flat_chain) for stage in stage_order or [UNNAMED_STAGE]
    }
    first_values = next(iter(stages.values()))
    start_from = "model.backbone" not in first_values and first_values.get("train.start_from")
    inherited_values = _read_inherited_values(str(start_from)) if start_from else {}
    for previous_stage, stage in itertools.pairwise(stages):
        if any(values.get(f"stages.{stage}.train.start_from") for values in flat_chain):
            raise InputError(
                f"{origin}: stage {stage} starts from {previous_stage}, "
                "so it cannot set train.start_from"
            )
        stages[stage]["train.start_from"] = get_stage_model_path(previous_stage)
    return {
        stage: _to_config(
            inherited_values | values, f"{origin}, stage {stage}" if stage else origin
        )
        for stage, values in stages.items()
    }


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Load a recipe and return the config of its last stage, which produces the final model."""
    return next(reversed(load_recipe(name, overrides).values()))


def get_stage_directory(stage: str) -> str:
    """Return the run directory of `stage`, relative to the recipe's run directory."""
    return f"stages/{stage}"


def get_stage_model_path(stage: str) -> str:
    """Return the model file of `stage`, relative to the recipe's run directory."""
    return f"{get_stage_directory(stage)}/{MODEL_FILENAME}"


def serialize_recipe(recipe: Recipe) -> bytes:
    """Serialize every value of `recipe` as TOML that `load_recipe` reads.

    A recipe with stages gets a `provenance` table, which distinguishes it from a user's file.
    """
    if UNNAMED_STAGE in recipe:
        return tomli_w.dumps(to_dict(recipe[UNNAMED_STAGE])).encode()
    stages = {stage: to_dict(config) for stage, config in recipe.items()}
    for values in list(stages.values())[1:]:
        del values["train"]["start_from"]
    provenance = {"generator": _GENERATOR, "version": version("pdfnet-jax")}
    return tomli_w.dumps({_PROVENANCE_KEY: provenance, "stages": stages}).encode()


def is_generated_recipe(content: bytes) -> bool:
    """Return whether `content` is a recipe with stages that this package serialized."""
    try:
        return content.startswith(_LEGACY_HEADER) or _has_provenance(
            tomllib.loads(content.decode())
        )
    except tomllib.TOMLDecodeError, UnicodeDecodeError:
        return False


def _has_provenance(values: ConfigDict) -> bool:
    provenance = values.get(_PROVENANCE_KEY)
    return isinstance(provenance, dict) and provenance.get("generator") == _GENERATOR


def _strip_provenance(values: ConfigDict) -> ConfigDict:
    if not _has_provenance(values):
        return values
    return {key: value for key, value in values.items() if key != _PROVENANCE_KEY}


def _resolve_dict_chain(content: Mapping[str, Any]) -> list[ConfigDict]:
    def to_builtin(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    flat_content = flatten_dict(dict(content), keep_empty_nodes=True, sep=".")
    values = {key: to_builtin(value) for key, value in flat_content.items()}
    base_chain = _read_file_chain(str(values.pop("extends"))) if "extends" in values else []
    return [*base_chain, unflatten_dict(values, sep=".")]


def _read_file_chain(name: str) -> list[ConfigDict]:
    if not is_remote(name):
        return read_config_chain(name)
    directory, _, filename = name.rpartition("/")
    with closing(BucketMirror(directory)) as mirror:
        mirror.pull(filename)
        if not (mirror.local / filename).is_file():
            raise InputError(f"{name}: no such file")
        return read_config_chain(str(mirror.local / filename))


def _resolve_stage_order(
    chain: list[ConfigDict], flat_chain: list[ConfigDict], *, origin: str
) -> list[str]:
    """Append each file's new stages to the inherited ones, unless it sets `stage_order`."""
    known_stages: list[str] = []
    order: list[str] = []
    # The last entry of `flat_chain` is the overrides, which cannot define a stage.
    for values, flat_values in zip([*chain, {}], flat_chain, strict=True):
        stages = values.get("stages", {})
        if not isinstance(stages, dict) or not all(
            isinstance(stage_values, dict) and re.fullmatch(r"[a-z\d_-]+", name)
            for name, stage_values in stages.items()
        ):
            raise InputError(
                f"{origin}: invalid stages: expected [stages.NAME] tables, with names of "
                "lowercase letters, digits, dashes and underscores"
            )
        new_stages = [stage for stage in stages if stage not in known_stages]
        known_stages += new_stages
        order = flat_values.get("stage_order", order + new_stages)
        is_unique_list = isinstance(order, list) and len(set(map(str, order))) == len(order)
        if not is_unique_list or (known_stages and not order):
            raise InputError(
                f"{origin}: invalid stage_order: expected a non-empty list of unique stage names, "
                f"got {order!r}"
            )
        configured_stages = (key.split(".")[1] for key in flat_values if key.startswith("stages."))
        for stage in [*order, *configured_stages]:
            if stage not in known_stages:
                raise InputError(
                    f"{origin}: unknown stage {stage}; "
                    f"defined stages: {', '.join(known_stages) or 'none'}"
                )
    return order


def _merge_stage_values(stage: str, flat_chain: list[ConfigDict]) -> ConfigDict:
    merged: ConfigDict = {}
    prefix = f"stages.{stage}."
    for values in flat_chain:
        for layer in (
            {k: v for k, v in values.items() if not re.match(r"stages\.|stage_order$", k)},
            {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)},
        ):
            if "train.steps" in layer:  # Epochs take precedence only over earlier steps.
                merged.pop("train.epochs", None)
            merged |= layer
    return merged


def _to_config(flat_values: ConfigDict, origin: str) -> Config:
    validate_keys(Config, flat_values, origin=origin)
    return from_dict(Config, unflatten_dict(flat_values, sep="."), origin=origin)


def _read_inherited_values(start_from: str) -> ConfigDict:
    """Read a starting model's architecture, and its backbone's training and storage settings."""
    model = read_model_file(resolve_model_path(start_from))
    if model.method != NETWORK_METHOD:
        raise InputError(
            f"invalid train.start_from: expected a network, such as light, got {start_from}"
        )
    stored = model.provenance.get("train", {})
    train = {
        key: stored[key]
        for key in ("frozen", "backbone_rate_factor", "lora_rate_factor")
        if key in stored
    }
    output = {"changes_only": bool(model.base)}
    return flatten_keys({"model": model.config, "train": train, "output": output})
