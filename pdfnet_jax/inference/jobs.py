"""Plans a batch: each input's output paths, checked against existing files before any work."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import MAX_PIXELS
from pdfnet_jax.geo.bands import Bands
from pdfnet_jax.geo.sizes import is_scene_sized
from pdfnet_jax.inference.inputs import find_images
from pdfnet_jax.io.files import LAYER_SUFFIXES, list_layer_files, validate_suffix
from pdfnet_jax.io.output import validate_outputs
from pdfnet_jax.io.provenance import Provenance, compute_short_hash, read_provenance
from pdfnet_jax.io.readers import AOI, BandFiles, ImageHeader, ImageSource, read_header

if TYPE_CHECKING:
    from pdfnet_jax.io.zones import Zones

VISUALIZATION_SUFFIXES = (".overlay.png", ".stages.png")
OUTPUT_SUFFIXES = (".png", ".tif", ".geojson", ".gpkg", *VISUALIZATION_SUFFIXES)


@dataclass(frozen=True)
class PredictOptions:
    """The options of a batch, as in `pdfnet predict`.

    Attributes:
        model_name: The name of a shipped model, or of the model's file.
        model_file_hash: The hash of the model's file, for the outputs' provenance.
        band_files: With one file per band, the names of the red, green and blue files.
        polygon_format: The suffix of each scene's vector file, if there is one.
        zones: The vector file of the zones.
        zone_field: Its attribute that names each zone.
        counts: The CSV file of the counts by zone.
    """

    model_name: str = ""
    model_file_hash: str = ""
    average_views: bool = False
    precision: str = "auto"
    bands: Bands = ()
    band_files: tuple[str, ...] = ()
    window: str | None = None
    object_size: str | None = None
    aoi: AOI | None = None
    polygon_format: str | None = None
    threshold: float | None = None
    min_area: float = 0.0
    overlay: bool = False
    stages: bool = False
    layer: Path | None = None
    report: Path | None = None
    zones: Path | None = None
    zone_field: str | None = None
    counts: Path | None = None
    overwrite: bool = False

    @property
    def summary_paths(self) -> list[Path]:
        """The outputs that contain the objects of all scenes."""
        return [path for path in (self.layer, self.counts, self.report) if path]

    @property
    def needs_detections(self) -> bool:
        """Whether any output lists objects."""
        return bool(self.polygon_format or self.summary_paths)

    @cached_property
    def model_hash(self) -> str:
        """The hash of the model and of the package version, which both determine a map."""
        # A precision of "auto" stays unresolved, so that a batch resumes on another CPU.
        model_id = f"{self.model_file_hash} {self.average_views} {self.precision}"
        return compute_short_hash(f"{model_id} {version('pdfnet-jax')}")

    @cached_property
    def zone_polygons(self) -> "Zones | None":
        """The content of `zones`, which is read once."""
        if not self.zones:
            return None
        from pdfnet_jax.io.zones import read_zones  # It loads GDAL.

        return read_zones(self.zones, self.zone_field)

    @cached_property
    def map_settings_hash(self) -> str:
        """The hash of the options that determine a map."""
        aoi = compute_short_hash(self.aoi.read_bytes()) if isinstance(self.aoi, Path) else self.aoi
        settings = self.bands, self.window, self.object_size, aoi, self.threshold
        return compute_short_hash(repr(settings))


@dataclass(frozen=True)
class Job:
    """One image and its outputs.

    Attributes:
        image: The input.
        header: Its shape, and the files that it is read from.
        output_directory: The root of the outputs.
        name: The scene name, which is each output's relative path without its suffix.
        options: The options of the batch.
        header_error: Why the header could not be read. The job then fails with this error.
    """

    image: ImageSource
    header: ImageHeader
    output_directory: Path
    name: str
    options: PredictOptions
    header_error: InputError | None = field(default=None, compare=False)

    @property
    def map_path(self) -> Path:
        """The saliency map: a GeoTIFF for a georeferenced or huge image, and otherwise a PNG."""
        height, width = self.header.shape
        needs_tiff = self.header.is_georeferenced or height * width > MAX_PIXELS
        return self.get_output_path(".tif" if needs_tiff else ".png")

    @property
    def polygons_path(self) -> Path | None:
        """The vector file, if it is requested."""
        suffix = self.options.polygon_format
        return self.get_output_path(f".{suffix}") if suffix else None

    @property
    def overlay_path(self) -> Path | None:
        """The image with its polygons, if it is requested."""
        return self.get_output_path(".overlay.png") if self.options.overlay else None

    @property
    def stages_path(self) -> Path | None:
        """The sheet of intermediate maps, if it is requested."""
        return self.get_output_path(".stages.png") if self.options.stages else None

    @property
    def input_paths(self) -> tuple[Path, ...]:
        """The local files that it reads, which no output may replace."""
        vector_files = self.options.aoi, self.options.zones
        return (*self.header.files, *(file for file in vector_files if isinstance(file, Path)))

    @property
    def output_paths(self) -> list[Path]:
        """All requested outputs."""
        paths = self.map_path, self.polygons_path, self.overlay_path, self.stages_path
        return [path for path in paths if path]

    @property
    def is_large(self) -> bool:
        """Whether the image needs enough windows to occupy all threads by itself."""
        return is_scene_sized(self.header.shape)

    def get_output_path(self, suffix: str) -> Path:
        """Return the path of the output with `suffix`."""
        return self.output_directory / (self.name + suffix)

    def build_provenance(self, output_path: Path) -> Provenance:
        """Return the provenance that `output_path` has when it is up to date."""
        options = self.options
        has_objects = output_path not in (self.map_path, self.stages_path)
        object_options = repr(options.min_area if has_objects else None)
        if has_objects and output_path != self.overlay_path and options.zone_polygons:
            object_options += options.zone_polygons.content_hash
        filters_hash = compute_short_hash(object_options)
        return Provenance(
            self._input_hash, options.model_hash, options.map_settings_hash, filters_hash
        )

    def is_up_to_date(self, output_path: Path) -> bool:
        """Return whether the file was made from this image, by this model, with these options."""
        provenance = read_provenance(output_path)
        return provenance is not None and provenance == self.build_provenance(output_path)

    @cached_property
    def _input_hash(self) -> str:
        return compute_short_hash(self.header.compute_fingerprint())


def validate_object_filters(threshold: float | None, min_area: float) -> None:
    """Raise `InputError` unless `threshold` and `min_area` are in range."""
    if threshold is not None and not 0 <= threshold < 1:
        raise InputError(f"invalid `threshold`: expected a probability below 1, got {threshold}")
    if not min_area >= 0:
        raise InputError(f"invalid `min_area`: expected >= 0, got {min_area}")


def plan_jobs(
    inputs: Sequence[str | Path], output_directory: Path, options: PredictOptions
) -> list[Job]:
    """Return one job per image. Subdirectories of an input are mirrored in `output_directory`.

    Raises:
        InputError: If an output would replace an input, another output, or, without `overwrite`,
            a file that is not up to date.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory}: invalid `output_directory`: is a file")
    _ = options.zone_polygons  # Report an invalid file before any work.
    jobs_by_output: dict[str, Job] = {}
    for image, name in find_images(inputs, options.band_files):
        job = _create_job(image, output_directory, name, options)
        for path in job.output_paths:
            # Some file systems distinguish neither letter case nor Unicode normalization.
            key = unicodedata.normalize("NFC", str(path)).casefold()
            other = jobs_by_output.setdefault(key, job)
            if other is not job and not _is_same_image(other.image, image):
                raise InputError(
                    f"{image}: its output {path} would replace that of {other.image}; "
                    "rename one, or use separate output directories"
                )
    jobs = list({id(job): job for job in jobs_by_output.values()}.values())
    jobs_by_path = {path: job for job in jobs for path in job.output_paths}
    validate_outputs(
        jobs_by_path,
        inputs=(path for job in jobs for path in job.input_paths),
        overwrite=options.overwrite,
        is_replaceable=lambda path: (
            bool(jobs_by_path[path].header_error) or jobs_by_path[path].is_up_to_date(path)
        ),
    )
    for path in options.summary_paths:
        _validate_summary_path(path, jobs, options)
    return jobs


def resolve_job_paths(jobs: Sequence[Job]) -> set[Path]:
    """Return the resolved paths of all inputs and outputs of `jobs`."""
    return {path.resolve() for job in jobs for path in (*job.input_paths, *job.output_paths)}


def _create_job(
    image: ImageSource, output_directory: Path, name: str, options: PredictOptions
) -> Job:
    try:
        return Job(image, read_header(image), output_directory, name, options)
    except InputError as error:
        files = image.files if isinstance(image, BandFiles) else (image,)
        header = ImageHeader(files=tuple(f for f in files if isinstance(f, Path) and f.exists()))
        return Job(image, header, output_directory, name, options, error)


def _validate_summary_path(path: Path, jobs: list[Job], options: PredictOptions) -> None:
    if path is not options.counts:
        validate_suffix(path, LAYER_SUFFIXES if path is options.layer else (".html", ".htm"))
    other_summaries = {other.resolve() for other in options.summary_paths if other is not path}
    if (resolve_job_paths(jobs) | other_summaries) & {
        file.resolve() for file in list_layer_files(path)
    }:
        raise InputError(f"{path}: would replace an input or another output; use another path")
    # With an up-to-date map this may be a rerun. The writer then compares the contents.
    validate_outputs(
        [path],
        overwrite=options.overwrite,
        is_replaceable=lambda _: any(job.is_up_to_date(job.map_path) for job in jobs),
    )


def _is_same_image(first: ImageSource, second: ImageSource) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second)
    return first == second
