"""The names and paths of the shipped models. Importing this module does not import JAX."""

import os
import re
from pathlib import Path

from pdfnet_jax.errors import InputError

WEIGHTS_DIRECTORY = Path(__file__).parent
HUB_FILENAME = "model.safetensors"
DEFAULT_MODEL = "light"
SHIPPED_MODELS = (
    *("light", "light-orssd", "large", "large-orssd"),
    *("paper-narrow", "lowrank", "lowrank-classic"),
)
PRECISIONS = ("auto", "float32", "bfloat16")
# Matmuls dominate these models' run time, and bfloat16 changes their S-measure by less than 0.0005.
SHIPPED_IN_BFLOAT16 = ("light", "light-orssd", "large", "large-orssd")


def resolve_model_path(model: str | os.PathLike) -> Path:
    """Return the file of a shipped model's name, a path, or hf://OWNER/NAME[@REVISION][/FILE].

    Raises:
        InputError: If there is no such model.
    """
    if isinstance(model, str) and model.startswith("hf://"):
        return _download_model(model)
    if isinstance(model, str) and model in SHIPPED_MODELS:
        return WEIGHTS_DIRECTORY / f"{model}.safetensors"
    if not (path := Path(model).expanduser()).is_file():
        raise InputError(
            f"{model}: no such model: expected a model file or one of {', '.join(SHIPPED_MODELS)}"
        )
    return path


def _download_model(url: str) -> Path:
    from huggingface_hub import hf_hub_download  # It is slow to import, and rarely needed.

    if not (match := re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", url)):
        raise InputError(f"{url}: invalid `model`: expected hf://OWNER/NAME[@REVISION][/FILE]")
    repository, revision, filename = match.groups()
    try:
        return Path(hf_hub_download(repository, filename or HUB_FILENAME, revision=revision))
    except Exception as error:  # Its errors have no common base class, and vary by HTTP client.
        raise InputError(f"{url}: download failed ({type(error).__name__})") from error
