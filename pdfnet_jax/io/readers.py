"""The entry points that open any image source, and dispatch to Pillow, GDAL or an array reader.

The readers that need GDAL are imported lazily: it is slow to load, and plain images do not need it.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import Mask
from pdfnet_jax.geo.bands import BandConfig, Bands
from pdfnet_jax.geo.raster import Raster, apply_exif_orientation, crop_raster, stack_rasters
from pdfnet_jax.geo.scene import Scene, build_scene, infer_preprocessing
from pdfnet_jax.geo.windows import Window
from pdfnet_jax.io.files import URL, File, InMemoryFile, is_raster_candidate, to_path_or_url
from pdfnet_jax.io.images import load_image, read_exif_orientation, read_image_shape
from pdfnet_jax.io.in_memory import IN_MEMORY_NAME, from_memory, from_pil, is_data_array

_MAX_HASHED_BYTES = 2**28

AOI = Path | tuple[float, ...]
"""An area of interest: a vector file of polygons, or a box (west, south, east, north)."""


@dataclass(frozen=True)
class BandFiles:
    """A scene that is stored as one file per band.

    Attributes:
        name: The scene's name, which is the common part of the file names.
        files: The red, green and blue files, or one grayscale file.
    """

    name: Path
    files: tuple[Path | URL, ...]

    def __str__(self) -> str:
        return str(self.name)


ImageSource = Path | URL | BandFiles | InMemoryFile


@dataclass(frozen=True)
class ImageHeader:
    """The properties of an image that are known without decoding its pixels.

    Attributes:
        shape: Its height and width.
        is_georeferenced: Whether it has a georeference.
        files: The local files that it is read from, including sidecar files and VRT sources.
        remote_signature: For a remote raster, a string that changes when its content does.
    """

    shape: tuple[int, int] = (0, 0)
    is_georeferenced: bool = False
    files: tuple[Path, ...] = ()
    remote_signature: str = ""

    def compute_fingerprint(self) -> str:
        """Hash the content, not the paths. A file over 256 MiB is hashed by size and mtime."""
        digest = hashlib.sha256(self.remote_signature.encode())
        for file in self.files:
            if (status := file.stat()).st_size > _MAX_HASHED_BYTES:
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
            else:
                with file.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()


@contextmanager
def open_scene(
    image: Any,
    *,
    bands: Bands = (),
    band_config: BandConfig = BandConfig(),
    aoi: AOI | None = None,
    has_mask: bool = False,
) -> Iterator[Scene]:
    """Open an image for windowed reading as uint8 RGB.

    Args:
        image: A path, a URL, a list of these with one per band, an open rasterio data set, a PIL
            image, an array, or an xarray `DataArray` or `Dataset`.
        bands: The 1-based numbers of the red, green and blue bands. By default they are inferred.
        band_config: The preprocessing of a model's training rasters, to apply to a similar raster.
        aoi: The area of interest. The scene is cropped to its bounding box.
        has_mask: Whether a ground-truth mask labels the image's margin. It disables collar
            detection.

    Raises:
        InputError: If the image is unreadable, or `bands` or `aoi` is invalid.
        OutsideAOIError: If `aoi` does not intersect the image.
    """
    with open_image(image) as raster:
        raster, aoi_window, aoi_mask = crop_to_aoi(raster, aoi)
        preprocessing = infer_preprocessing(raster, bands, band_config, detect_collar=not has_mask)
        yield replace(build_scene(raster, preprocessing), aoi_window=aoi_window, aoi_mask=aoi_mask)


def crop_to_aoi(
    raster: Raster, aoi: AOI | None
) -> tuple[Raster, Window, Callable[[Window], Mask] | None]:
    """Return `raster` within the bounds of any `aoi`, and `Scene.aoi_window` and `aoi_mask`."""
    if aoi is None:
        return raster, (slice(None), slice(None)), None
    from pdfnet_jax.io.aoi import locate_aoi

    aoi_window, aoi_mask = locate_aoi(aoi, raster)
    return crop_raster(raster, aoi_window), aoi_window, aoi_mask


@contextmanager
def open_image(image: Any) -> Iterator[Raster]:
    """Open any `image` that `open_scene` accepts, as a raster with its raw values and all bands."""
    if isinstance(image, list | tuple) and image and isinstance(image[0], str | os.PathLike):
        image = BandFiles(Path(IN_MEMORY_NAME), tuple(map(to_path_or_url, image)))
    if isinstance(image, BandFiles):
        if len(image.files) not in (1, 3):
            raise InputError(
                f"{image}: expected 3 band files (red, green, blue) or 1 (grayscale), "
                f"got {len(image.files)}"
            )
        from pdfnet_jax.io.gdal import open_raster

        with ExitStack() as stack:
            rasters = [stack.enter_context(open_raster(file)) for file in image.files]
            yield stack_rasters(str(image), rasters)
    elif isinstance(image, str | os.PathLike | InMemoryFile | URL):
        file = to_path_or_url(image) if isinstance(image, str | os.PathLike) else image
        with open_if_raster(file) as raster:
            if raster:
                yield raster
            else:
                assert not isinstance(file, URL)
                yield from_pil(load_image(file), str(file))
    elif hasattr(image, "colorinterp"):  # An open rasterio data set.
        from pdfnet_jax.io.gdal import from_dataset

        yield from_dataset(image)
    elif is_data_array(image):
        from pdfnet_jax.io.data_array import from_xarray

        yield from_xarray(image)
    else:
        yield from_memory(image)


@contextmanager
def open_if_raster(file: File | URL) -> Iterator[Raster | None]:
    """Open `file` with GDAL, or yield None if it is a plain image, which Pillow decodes."""
    if not is_raster_candidate(file):
        yield None
        return
    from pdfnet_jax.io.gdal import open_raster

    with open_raster(file) as raster:
        if raster.is_plain_image:
            yield None
        elif raster.georeference or isinstance(file, URL):
            yield raster
        else:
            yield apply_exif_orientation(raster, read_exif_orientation(file))


def read_header(image: ImageSource) -> ImageHeader:
    """Read the header of `image`. Raise `InputError` if it is unreadable."""
    if isinstance(image, InMemoryFile):
        with open_if_raster(image) as raster:
            shape = raster.shape if raster else read_image_shape(image)
            digest = hashlib.sha256(image.content).hexdigest()
            return ImageHeader(shape, bool(raster and raster.georeference), remote_signature=digest)
    with open_image(image) if isinstance(image, BandFiles) else open_if_raster(image) as raster:
        if raster:
            return ImageHeader(
                raster.shape, bool(raster.georeference), raster.files, raster.remote_signature
            )
    assert isinstance(image, Path)
    return ImageHeader(read_image_shape(image), files=(image,))


def group_band_files(files: Iterable[Path], band_names: Sequence[str]) -> list[BandFiles]:
    """Group single-band files into scenes, by the rest of their names.

    Args:
        files: The candidate files. Those that match no band name are ignored.
        band_names: For red, green and blue, a token of the file name, such as "B04" or "B04.jp2".
            The latter also matches "B04_10m.jp2".

    Raises:
        InputError: If a scene has no file, or several files, for one of the bands.
    """
    scenes: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in files:
        for band_name in band_names:
            if match := re.search(_build_band_pattern(band_name), file.name):
                affixes = file.stem[: match.start()], file.stem[match.end() :]
                stem = "_".join(filter(None, (affix.strip("_-. ") for affix in affixes)))
                scene_name = file.with_name(stem or file.absolute().parent.name)
                if (other_file := scenes[scene_name].setdefault(band_name, file)) != file:
                    raise InputError(
                        f"{file}: ambiguous `bands`: {band_name} also matches {other_file}"
                    )
    for scene_name, files_by_band in scenes.items():
        if missing_names := [name for name in band_names if name not in files_by_band]:
            raise InputError(f"{scene_name}: no file matches {missing_names[0]} in `bands`")
    return [
        BandFiles(scene_name, tuple(files_by_band[name] for name in band_names))
        for scene_name, files_by_band in scenes.items()
    ]


def _build_band_pattern(band_name: str) -> str:
    token = re.escape(band_name).replace(r"\.", r"(?:_\d+m)?\.")
    return rf"(?i)(?<![a-z\d]){token}(?![a-z\d])"
