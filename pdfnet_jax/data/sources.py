"""Sources of pairs: a directory, a zip archive, a TFDS build, or synthetic scenes."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Literal

from pdfnet_jax.config import Count, Fraction, PositiveCount
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.naming import BASIC_NAMING
from pdfnet_jax.data.official import SPLIT_SIZES
from pdfnet_jax.data.pairs import Pair, Splits, attach_mask_encodings
from pdfnet_jax.data.synthetic import generate_pairs
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.buckets import BucketMirror, is_remote, translate_bucket_errors

logger = logging.getLogger(__name__)

_MAX_ORSSD_ID, _MAX_EORSSD_ID = 800, 2000
_ORSSD_TRAIN_COUNT, _EORSSD_TRAIN_COUNT = (
    SPLIT_SIZES[name]["train"] for name in ("orssd", "eorssd")
)
_SYNTHETIC_PAIR_COUNT = 40


@dataclass(frozen=True)
class DataConfig:
    """The `data` config section.

    Attributes:
        source: A directory, zip archive or TFDS build, as a path or a gs:// URL.
        dataset: The dataset to download or generate if there is no `source`, or the build to read
            from a TFDS directory that has several.
        pairs: With "orssd", the training pairs that EORSSD adds to ORSSD are excluded.
        tfds_dir: The TFDS data directory to build in.
        bands: The red, green and blue bands of rasters.
        mask_objects: The mask values of objects, if the masks are ambiguous.
        mask_void: The mask values of unlabeled pixels, which are ignored.
        validation_share: The fraction of pairs to hold out if there is no validation split.
    """

    source: str = ""
    dataset: Literal["orssd", "eorssd", "orsi4199", "synthetic"] = "orssd"
    pairs: Literal["all", "orssd"] = "all"
    tfds_dir: str = ""
    bands: tuple[PositiveCount, ...] = ()
    mask_objects: tuple[Count, ...] = ()
    mask_void: tuple[Count, ...] = ()
    validation_share: Fraction = 0.1


@contextmanager
def open_source(config: DataConfig) -> Iterator[Splits]:
    """Yield the pairs that `config` selects. Local copies of bucket files are deleted on exit."""
    with _open_mirrored_source(config) as splits:
        train_count = len(splits.get("train", []))
        if config.dataset == "eorssd" and train_count < 1000:
            logger.warning(
                f"data.dataset is eorssd: expected {_EORSSD_TRAIN_COUNT:,} training pairs, "
                f"got {train_count}"
            )
        yield exclude_eorssd_pairs(splits) if config.pairs == "orssd" else splits


def get_test_pairs(splits: Splits, origin: object) -> list[Pair]:
    """Return the test split, or raise an `InputError` that names `origin`."""
    if "test" not in splits:
        raise InputError(f"{origin}: has no test split, only {' and '.join(splits) or 'no pairs'}")
    return splits["test"]


def is_packed_dataset(path: Path) -> bool:
    """Return whether `path` is a zip archive or a TFDS directory, whose images are not files."""
    return path.suffix.lower() == ".zip" if path.is_file() else bool(_list_tfds_builds(path))


def get_packed_dataset_name(path: Path) -> str:
    """Return a zip archive's stem, or the builder config of a TFDS build."""
    build_directory = _find_tfds_build(path, DataConfig.dataset)
    return build_directory.absolute().parent.name if build_directory else path.stem


def read_test_pairs(path: Path) -> Sequence[Pair]:
    """Read the test split of a zip archive or a TFDS build, without inferring mask encodings.

    Raises:
        InputError: If it is unreadable or has no test split.
    """
    if build_directory := _find_tfds_build(path, DataConfig.dataset):
        logger.info(f"Reading the test split of the TFDS dataset in {build_directory}")
        return get_test_pairs(_import_tfds().read_dataset(build_directory), path)
    splits = find_pairs(path)
    if splits.keys() == {"train"} and BASIC_NAMING.parse_path(path.stem).split == "test":
        return splits["train"]  # The default split of pairs, in an archive such as test.zip.
    return get_test_pairs(splits, path)


def exclude_eorssd_pairs(splits: Splits) -> Splits:
    """Exclude the pairs that EORSSD adds to ORSSD, except from the test split.

    In EORSSD, the IDs 1 to 800 are the pairs of ORSSD, and 801 to 2000 are the added ones.
    """
    fitted_splits = {split: pairs for split, pairs in splits.items() if split != "test"}
    pair_ids = [_parse_pair_id(pair) for pairs in fitted_splits.values() for pair in pairs]
    orssd_count = sum(0 < pair_id <= _MAX_ORSSD_ID for pair_id in pair_ids)
    added_count = sum(_MAX_ORSSD_ID < pair_id <= _MAX_EORSSD_ID for pair_id in pair_ids)
    is_eorssd = (
        0 < added_count <= _EORSSD_TRAIN_COUNT - _ORSSD_TRAIN_COUNT
        and orssd_count <= _ORSSD_TRAIN_COUNT
        and max(pair_ids) <= _MAX_EORSSD_ID
        and 0 not in pair_ids
    )
    if not is_eorssd:  # Other datasets have numeric names too.
        return splits
    logger.info(f"Excluded {added_count} pairs that EORSSD adds, because data.pairs is orssd")
    return splits | {
        split: [pair for pair in pairs if _parse_pair_id(pair) <= _MAX_ORSSD_ID]
        for split, pairs in fitted_splits.items()
    }


def _parse_pair_id(pair: Pair) -> int:
    """Return the number in a four-digit name, or -1 for any other name."""
    stem = pair.name.rpartition("/")[2]
    return int(stem) if re.fullmatch(r"\d{4}", stem) else -1


@contextmanager
def _open_mirrored_source(config: DataConfig) -> Iterator[Splits]:
    """Mirror a remote data.source or data.tfds_dir locally, for the duration of the context."""
    with ExitStack() as stack:
        if is_remote(config.source):
            bucket, _, prefix = config.source.removeprefix("gs://").partition("/")
            mirror = stack.enter_context(closing(BucketMirror(f"gs://{bucket}")))
            with translate_bucket_errors(config.source):
                is_tfds = any((mirror.remote / prefix / "orssd").glob("*/*/dataset_info.json"))
            # A TFDS data directory may contain other, very large datasets.
            mirror.pull(f"{prefix}/orssd" if is_tfds else prefix)
            if not (mirror.local / prefix).exists():
                raise InputError(f"{config.source}: no such file or directory")
            config = replace(config, source=str(mirror.local / prefix))
        if not is_remote(config.tfds_dir):
            yield _read_local_source(config)
            return
        mirror = stack.enter_context(closing(BucketMirror(config.tfds_dir)))
        mirror.pull("orssd")
        splits = _read_local_source(replace(config, tfds_dir=str(mirror.local)))
        mirror.push("orssd")
        yield splits


def _read_local_source(config: DataConfig) -> Splits:
    source = Path(config.source).expanduser() if config.source else None
    if source is None and config.dataset == "synthetic":
        return {"train": generate_pairs(_SYNTHETIC_PAIR_COUNT)}
    if source and (build_directory := _find_tfds_build(source, config.dataset)):
        logger.info(f"Reading the TFDS dataset in {build_directory}")
        return _import_tfds().read_dataset(build_directory)
    if source and not config.tfds_dir:
        return attach_mask_encodings(
            find_pairs(source), object_values=config.mask_objects, ignore_values=config.mask_void
        )
    if config.mask_objects or config.mask_void:
        raise InputError(
            "data.mask_objects and data.mask_void require a directory or zip archive in "
            "data.source, and an unset data.tfds_dir"
        )
    tfds = _import_tfds()
    data_dir = Path(config.tfds_dir).expanduser() if config.tfds_dir else None
    if source:
        builder_config = tfds.select_builder_config(source, data_dir)
        return tfds.read_dataset(
            tfds.build_dataset(builder_config, source=source, data_dir=data_dir)
        )
    build_directory = tfds.build_dataset(config.dataset, data_dir=data_dir)
    splits = tfds.read_dataset(build_directory)
    sizes = {split: len(pairs) for split, pairs in splits.items()}
    if sizes != SPLIT_SIZES[config.dataset]:  # `tfds build` accepts any pairs under this name.
        logger.warning(
            f"{build_directory}: is not the official {config.dataset}: expected the split sizes "
            f"{SPLIT_SIZES[config.dataset]}, got {sizes}; delete it to build the official one"
        )
    return splits


def _list_tfds_builds(directory: Path) -> list[Path]:
    """List the builds, given any of the four levels of DATA_DIR/orssd/CONFIG/VERSION."""
    patterns = (
        "orssd/*/*.*.*/",
        "*orssd/*.*.*/",
        "orsi4199/*.*.*/",
        "custom_*/*.*.*/",
        "*.*.*/",
        "",
    )
    return [
        info_path.parent
        for pattern in patterns
        for info_path in sorted(directory.glob(f"{pattern}dataset_info.json"))
        # A Hugging Face data set has a dataset_info.json too, beside its images.
        if "incomplete" not in info_path.parent.name
        and info_path.with_name("features.json").exists()
    ]


def _find_tfds_build(directory: Path, dataset: str) -> Path | None:
    """Find the latest build of `dataset`. With the default `dataset`, a sole other build serves."""
    builds = {build.absolute().parent.name: build for build in _list_tfds_builds(directory)}
    if dataset in builds or not builds:
        return builds.get(dataset)
    if dataset in ("eorssd", "orsi4199"):
        raise InputError(
            f"{directory}: data.dataset is {dataset}, but there is no build of {dataset}"
        )
    if len(builds) > 1:
        choices = ", ".join(str(build.parent) for build in builds.values())
        raise InputError(f"{directory}: has several TFDS builds; pass one of {choices}")
    return builds.popitem()[1]


def _import_tfds() -> ModuleType:
    try:
        from pdfnet_jax.data import tfds  # Training from a directory must work without TFDS.
    except ModuleNotFoundError as error:
        raise InputError(
            f"this data source requires tensorflow-datasets ({error}); install it, "
            "or set data.source to a directory of images and masks"
        ) from error
    return tfds
