"""The model file format: safetensors, with JSON metadata. Nothing is pickled.

A tensor is stored as "PART/NAME". The metadata keys are written as string literals, independent of
the field names of `ModelFile`.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.output import write_output

FORMAT = "pdfnet-jax"
FORMAT_VERSION = 2
_SUPPORTED_VERSIONS = ("1", "2")  # Version 2 is a superset of version 1.

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class ModelFile:
    """The contents of a model file.

    Attributes:
        method: The detection method, which determines how the other fields are interpreted.
        config: That method's config.
        input_scaling: The input normalization, and the band config of the training data.
        parts: Tensors by part name, such as "network". Empty in a config-only file.
        base: For each part that stores only its fine-tuned tensors, a reference to the pretrained
            weights that supply the others.
        provenance: The training config, data and step that produced the tensors.
    """

    method: str
    config: dict[str, Any]
    input_scaling: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Tensors] = field(default_factory=dict)
    base: dict[str, dict[str, str]] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)


def write_model_file(path: Path, model_file: ModelFile) -> None:
    """Write `model_file` to `path` atomically, unless that file already has the same contents."""
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "method": model_file.method,
        "config": json.dumps(model_file.config),
        "input_scaling": json.dumps(model_file.input_scaling),
        "base": json.dumps(model_file.base),
        "provenance": json.dumps(model_file.provenance),
    }
    tensors = {
        f"{part_name}/{name}": np.asarray(tensor, order="C")
        for part_name, part in model_file.parts.items()
        for name, tensor in part.items()
    }
    # The key order of the header is not deterministic, so the files' bytes cannot be compared.
    if not (path.exists() and _has_contents(path, tensors, metadata)):
        write_output(path, safetensors.numpy.save(tensors, metadata))


def read_model_file(path: Path) -> ModelFile:
    """Read a model file of any supported format version.

    Raises:
        InputError: If the file is missing, corrupt, or of another format or version.
    """
    tensors, metadata = read_tensors(path)
    if (file_format := metadata.get("format")) != FORMAT:
        raise InputError(
            f"{path}: not a pdfnet-jax model: expected format {FORMAT!r}, got {file_format!r}"
        )
    if (version := metadata.get("format_version")) not in _SUPPORTED_VERSIONS:
        raise InputError(
            f"{path}: unsupported format_version: expected {' or '.join(_SUPPORTED_VERSIONS)}, "
            f"got {version}; upgrade pdfnet-jax"
        )
    parts: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        part_name, _, name = key.partition("/")
        parts.setdefault(part_name, {})[name] = tensor
    try:
        return ModelFile(
            method=metadata["method"],
            config=dict(json.loads(metadata["config"])),
            input_scaling=dict(json.loads(metadata["input_scaling"])),
            parts=parts,
            base=dict(json.loads(metadata["base"])),
            provenance=dict(json.loads(metadata["provenance"])),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: invalid model metadata: {error!r}") from error


def read_tensors(path: Path, prefixes: tuple[str, ...] = ("",)) -> tuple[Tensors, dict[str, str]]:
    """Return a safetensors file's tensors whose names start with any prefix, and its metadata.

    Raises:
        InputError: If the file is missing, truncated, or not a safetensors file.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: truncated, or not a safetensors file ({error})") from error


def _has_contents(path: Path, tensors: Tensors, metadata: dict[str, str]) -> bool:
    try:
        stored_tensors, stored_metadata = read_tensors(path)
    except InputError:
        return False
    has_same_tensors = safetensors.numpy.save(stored_tensors) == safetensors.numpy.save(tensors)
    return has_same_tensors and stored_metadata == metadata
