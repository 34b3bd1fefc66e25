"""Expands the user's input paths and URLs into scenes."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pdfnet_jax.data.sources import is_packed_dataset, read_test_pairs
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import (
    URL,
    is_image_file,
    is_unsupported_image,
    list_directory,
    log_skipped_files,
    to_path_or_url,
)
from pdfnet_jax.io.provenance import has_provenance
from pdfnet_jax.io.readers import BandFiles, ImageSource, group_band_files

_AUXILIARY_FILE = re.compile(
    r"""/QI_DATA/ | \.SAFE/(HTML|preview)/            # Sentinel masks and previews
    | _\d{8}T\d{6}_(SCL|AOT|WVP)_\d\dm\.\w+$          # Sentinel-2 L2A layers
    | /L[CETO]0\d_\w+_(QA_\w+|B?QA|[SV][AZ]A|thumb_\w+)\.\w+$  # Landsat quality and angles
    | _udm2?(_clip)?\.tif$                            # Planet's usable data masks
    """,
    re.VERBOSE,
)
_RESOLUTION_IN_NAME = r"\bR\d\dm/(T\d\d[A-Z]{3}_\d{8}T\d{6})(_\d\dm)?$"


def find_images(
    inputs: Sequence[str | Path], band_files: Sequence[str] = ()
) -> Iterator[tuple[ImageSource, str]]:
    """Yield each image with its scene name: its path within the input directory, without suffix.

    Args:
        inputs: Image files, directories and URLs. In a directory, our own outputs are skipped.
            A zip archive or a TFDS build stands for its test split.
        band_files: If given, an image is a group of files whose names contain these. Without
            `inputs`, they are the paths or URLs of the bands of one image.
    """
    if not inputs:
        yield _build_single_scene(band_files)
        return
    files: list[Path] = []
    for source in map(to_path_or_url, inputs):
        if isinstance(source, URL):
            if band_files or not source.name:
                raise InputError(f"{source}: expected the URL of one file with all bands")
            yield source, Path(source.name).stem
        elif is_packed_dataset(source):
            yield from ((pair.files[0], pair.name) for pair in read_test_pairs(source))
        elif source.is_file():
            files.append(source)
        elif band_files:
            for scene in _group_bands(_list_images(source), band_files, source):
                yield scene, scene.name.relative_to(source).as_posix()
        else:
            for file in _list_images(source):
                yield file, file.relative_to(source).with_suffix("").as_posix()
    if band_files and files:
        yield from ((scene, scene.name.name) for scene in _group_bands(files, band_files, files[0]))
    else:
        yield from ((file, file.stem) for file in files)


def find_named_scenes(
    inputs: Sequence[str | Path], band_files: Sequence[str] = ()
) -> dict[str, ImageSource]:
    """Return the result of `find_images` by scene name, which must be unique."""
    scenes: dict[str, ImageSource] = {}
    for image, name in find_images(inputs, band_files):
        if (other := scenes.setdefault(name, image)) != image:
            raise InputError(f"{image}: has the same name as {other}; pass their parent directory")
    return scenes


def _list_images(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory}: no such file or directory")
    files = list_directory(directory)
    unsupported = (file for path, file in files.items() if is_unsupported_image(path))
    log_skipped_files(unsupported, "unsupported format")
    images = [f for path, f in files.items() if is_image_file(path) and not _is_own_output(f)]
    auxiliary_files = set(filter(_is_auxiliary_file, images))
    if len(auxiliary_files) < len(images):  # Otherwise the user has asked for just these.
        log_skipped_files(sorted(auxiliary_files), "quality mask or preview")
        images = [file for file in images if file not in auxiliary_files]
    if not images:
        raise InputError(f"{directory}: contains no images")
    return images


def _is_auxiliary_file(file: Path) -> bool:
    """Return whether `file` belongs to a satellite product, but is not an image of the ground."""
    return bool(_AUXILIARY_FILE.search(file.absolute().as_posix()))


def _is_own_output(file: Path) -> bool:
    try:
        return file.suffix in (".png", ".tif") and has_provenance(file)
    except OSError:  # The job of an unreadable file reports it.
        return False


def _group_bands(files: list[Path], band_files: Sequence[str], origin: Path) -> list[BandFiles]:
    if not (scenes := group_band_files(files, band_files)):
        raise InputError(f"{origin}: invalid `bands`: no file name contains {band_files[0]}")
    # A Sentinel-2 L2A product has each scene at three resolutions. The finest is sorted first.
    finest: dict[str, BandFiles] = {}
    for scene in sorted(scenes, key=str):
        finest.setdefault(re.sub(_RESOLUTION_IN_NAME, r"\1", scene.name.as_posix()), scene)
    return list(finest.values())


def _build_single_scene(band_files: Sequence[str]) -> tuple[ImageSource, str]:
    """Name the scene by the common prefix of its band files."""
    if not band_files:
        raise InputError("expected an image or a directory, or the files of one scene as `bands`")
    files = tuple(map(to_path_or_url, band_files))
    tokens = zip(*(re.split(r"(?=[-_.])", file.name) for file in files), strict=False)
    common_tokens = itertools.takewhile(lambda column: len(set(column)) == 1, tokens)
    name = "".join(column[0] for column in common_tokens) or "scene"
    return BandFiles(Path(name), files), name
