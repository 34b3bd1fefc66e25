"""The TFDS builder. `tfds build tfds_orssd` finds this file by its name."""

import dataclasses
import importlib.util
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.official import SPLIT_SIZES
from pdfnet_jax.data.pairs import Pair, Splits, attach_mask_encodings, hash_pairs
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.windows import get_full_window
from pdfnet_jax.io.files import is_vector_file
from pdfnet_jax.io.images import encode_png, is_plain_jpeg
from pdfnet_jax.io.masks import read_scene_mask
from pdfnet_jax.io.readers import open_scene
from tfds_orssd.download import ARCHIVES, download_archive

_PLAIN_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"BM", b"GIF", b"RIFF")
_HOMEPAGES = {
    "orssd": "https://github.com/rmcong/ORSSD-dataset",
    "eorssd": "https://github.com/rmcong/EORSSD-dataset",
}
_CITATION = """\
ORSSD: Li, Cong, Hou, Zhang, Qian and Kwong, IEEE TGRS 2019.
EORSSD: Zhang, Cong, Li, Cheng, Fang, Cao, Zhao and Kwong, IEEE TIP 2021.
ORSI-4199: Tu, Wang, Li, Fan, Zhao and Luo, IEEE TGRS 2022.
"""


def require_array_record() -> None:
    """Raise `InputError` if array-record is missing. TFDS would fail only after the download."""
    if not importlib.util.find_spec("array_record"):
        raise InputError(
            "a TFDS dataset requires array-record, which TFDS installs only on Linux; set "
            "data.source to a directory or zip archive of images and masks, and unset data.tfds_dir"
        )


class _OfflineDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Skip the TFDS bucket, which lacks this dataset. The request hangs when offline."""


class Orssd(tfds.core.GeneratorBasedBuilder):
    """Optical remote sensing images, with pixel masks of their salient objects.

    `orssd` has 600 training and 200 test pairs; `eorssd` extends it to 1,400 and 600, with
    smaller objects. `orsi4199` has 2,000 and 2,199; it needs a manual directory, and has not been
    built from the real files. Image sizes vary, and some masks are empty. The features are `name`,
    `image` (8-bit RGB, with the EXIF orientation applied) and `mask` (0 or 255). ORSSD and EORSSD
    state no license; their authors ask for a citation.
    """

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES = {"1.0.0": "First release."}  # noqa: RUF012
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in SPLIT_SIZES]  # noqa: RUF012

    def __init__(self, *, file_format: Any = "array_record", **options: Any) -> None:
        # Unlike TFRecord, ArrayRecord is read and written without TensorFlow.
        super().__init__(file_format=file_format, **options)

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "name": tfds.features.Text(),
            "image": tfds.features.Image(shape=(None, None, 3)),
            "mask": tfds.features.Image(shape=(None, None, 1), encoding_format="png"),
        }
        return _OfflineDatasetInfo(
            builder=self,
            description=Orssd.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "mask"),
            homepage=_HOMEPAGES.get(self.builder_config.name),
            citation=_CITATION,
            metadata=tfds.core.MetadataDict(),
        )

    def download_and_prepare(
        self, *, download_dir: Any = None, download_config: Any = None, **options: Any
    ) -> None:
        """Build from `manual_dir` or the official archives; rebuild if the pairs have changed."""
        if self.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            require_array_record()
        config = download_config or tfds.download.DownloadConfig()
        if config.manual_dir:
            source = Path(config.manual_dir)
        elif self.is_prepared():
            source = Path(self.info.metadata["source"])
            if not source.exists():
                return
        elif self.builder_config.name not in ARCHIVES:
            raise InputError(
                f"{self.builder_config.name} has no automatic download; pass a local copy as "
                "data.source, or as `manual_dir` of the TFDS builder"
            )
        else:
            source = Path(
                download_dir or self.data_dir_root / "downloads", self.builder_config.name
            )
            for archive in ARCHIVES[self.builder_config.name]:
                download_archive(archive, source)

        self._splits = self._find_splits(source)
        self._metadata = {"source": str(source.resolve()), "sha256": hash_pairs(self._splits)}
        config = dataclasses.replace(config, manual_dir=source, try_download_gcs=False)
        if self.is_prepared() and self.info.metadata["sha256"] != self._metadata["sha256"]:
            if (stored_source := self.info.metadata["source"]) != self._metadata["source"]:
                raise InputError(
                    f"{self.data_dir}: was built from {stored_source}, and {source} has other "
                    "pairs; delete that build, or use another `data_dir`"
                )
            self._rebuild_dataset(download_config=config, **options)
        else:
            super().download_and_prepare(
                download_dir=download_dir, download_config=config, **options
            )

    def _rebuild_dataset(self, **options: Any) -> None:
        """Build in a staging directory, so that a failure leaves the existing build intact."""
        with tempfile.TemporaryDirectory(prefix=".", dir=self.data_dir_root) as staging_directory:
            builder = Orssd(
                data_dir=staging_directory,
                config=self.builder_config,
                file_format=self.info.file_format,
            )
            builder.download_and_prepare(**options)
            Path(self.data_dir).rename(Path(staging_directory, "stale"))
            Path(builder.data_dir).rename(self.data_dir)
        self.info.read_from_directory(self.data_dir)

    def _find_splits(self, source: Path) -> Splits:
        splits = find_pairs(source)
        sizes = {split: len(pairs) for split, pairs in splits.items()}
        for name, official_sizes in SPLIT_SIZES.items():
            if sizes == official_sizes and self.builder_config.name in SPLIT_SIZES.keys() - {name}:
                raise InputError(
                    f"{source}: expected {self.builder_config.name}, got the split sizes of "
                    f"{name}; use the builder config {name}"
                )
        return splits

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        self.info.metadata.update(self._metadata)
        splits = attach_mask_encodings(self._splits)
        return {split: self._generate_examples(pairs) for split, pairs in splits.items()}

    def _generate_examples(self, pairs: list[Pair]) -> Iterator[tuple[str, dict[str, Any]]]:
        for example in map_in_threads(_encode_example, pairs):
            yield example["name"], example


def _encode_example(pair: Pair) -> dict[str, Any]:
    image_file, mask_file = pair.files
    image_bytes = image_file.read_bytes()
    with open_scene(image_file, has_mask=True) as scene:
        is_raster = not image_bytes.startswith(_PLAIN_IMAGE_SIGNATURES)
        is_supported = not (is_raster or is_vector_file(mask_file))
        if is_supported:
            pixels, valid = scene.read(get_full_window(scene.shape))
            mask = read_scene_mask(mask_file, scene, pair.encoding)
    if not (is_supported and valid.all() and mask.valid.all()):
        raise InputError(
            f"{image_file}: a TFDS build cannot store rasters, nodata, ignored pixels or polygons; "
            "train directly from the source directory"
        )
    if not is_plain_jpeg(image_bytes) or scene.band_summary:
        image_bytes = encode_png(pixels)
    return {
        "name": pair.name,
        "image": io.BytesIO(image_bytes),
        "mask": io.BytesIO(encode_png(mask.values * np.uint8(255))),
    }
