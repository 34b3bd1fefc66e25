"""Building and reading of the TFDS dataset, without TensorFlow."""

import hashlib
import json
import os
import re
from pathlib import Path

import tensorflow_datasets as tfds

from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.official import SPLIT_SIZES, identify_dataset
from pdfnet_jax.data.pairs import Pair, Splits, hash_pairs
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import InMemoryFile
from tfds_orssd.tfds_orssd_dataset_builder import Orssd, require_array_record


def build_dataset(config: str, *, source: Path | None = None, data_dir: Path | None = None) -> Path:
    """Build the dataset as `tfds build` does, and return the directory of the build.

    Args:
        config: The builder config: "orssd", "eorssd", "orsi4199", or a result of
            `select_builder_config`.
        source: A directory or zip archive of pairs. By default, the official one is downloaded.
        data_dir: The TFDS data directory. By default, that of TFDS.
    """
    builder_config = config if config in SPLIT_SIZES else tfds.core.BuilderConfig(name=config)
    builder = Orssd(config=builder_config, data_dir=data_dir)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=source))
    return Path(builder.data_dir)


def select_builder_config(source: Path, data_dir: Path | None) -> str:
    """Return the builder config for the pairs in `source`, which replaces no other source's build.

    An official data set gets its own name. Other pairs get a name that derives from their path.
    """
    splits, resolved_source = find_pairs(source), source.resolve()
    official_name = identify_dataset(splits)
    for name in SPLIT_SIZES:
        builder = Orssd(config=name, data_dir=data_dir)
        if not builder.is_prepared():
            continue
        metadata = builder.info.metadata
        if metadata["source"] == str(resolved_source):
            return name
        if name == official_name and metadata["sha256"] != hash_pairs(splits):
            official_name = None
    stem = re.sub(r"[^a-z\d]+", "_", resolved_source.stem.lower())[:40]
    path_hash = hashlib.sha256(os.fsencode(resolved_source)).hexdigest()[:8]
    return official_name or f"custom_{stem}_{path_hash}"


def read_dataset(directory: Path) -> Splits:
    """Read the build in `directory`, without decoding its images.

    Raises:
        InputError: If the build is incomplete, or its source still exists and has changed.
    """
    require_array_record()
    try:
        metadata = json.loads((directory / "metadata.json").read_bytes())
        source, stored_hash = Path(metadata["source"]), metadata["sha256"]
        builder = tfds.builder_from_directory(directory)
        splits = {split: _read_split(builder, split) for split in builder.info.splits}
    except (OSError, KeyError, ValueError, RuntimeError, NotImplementedError) as error:
        raise InputError(
            f"{directory}: not a complete ArrayRecord build of tfds_orssd ({error}); rebuild it"
        ) from error
    if _hash_source(source) not in (None, stored_hash):
        raise InputError(f"{directory}: stale build: the pairs in {source} changed; rebuild it")
    return splits


def _hash_source(source: Path) -> str | None:
    try:
        return hash_pairs(find_pairs(source))
    except InputError, OSError:  # A build stays usable after its source is removed.
        return None


def _read_split(builder: tfds.core.DatasetBuilder, split: str) -> list[Pair]:
    decoders = {feature: tfds.decode.SkipDecoding() for feature in ("image", "mask")}
    pairs = []
    for example in builder.as_data_source(split, decoders=decoders):
        name = example["name"].decode()
        location = f"{builder.data_dir}: {split} pair {name}"
        image, mask = (InMemoryFile(location, example[feature]) for feature in decoders)
        pairs.append(Pair(name, image, mask))
    return sorted(pairs, key=lambda pair: pair.name)
