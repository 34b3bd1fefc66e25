"""Write a saliency map for each image or scene, and optionally its objects."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pdfnet_jax
from pdfnet_jax.cli.process import enable_compilation_cache, print_error
from pdfnet_jax.errors import InputError
from pdfnet_jax.models.weights import DEFAULT_MODEL, PRECISIONS, SHIPPED_MODELS, resolve_model_path
from pdfnet_jax.text import escape_unprintable, format_count

if TYPE_CHECKING:
    from pdfnet_jax.inference.batch import JobResult
    from pdfnet_jax.inference.jobs import PredictOptions

OPTION_NAMES = {"output_directory": "--out"}
_MAX_LISTED_SCENES = 50


def add_arguments(parser: ArgumentParser) -> None:
    """Define the command's options."""
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="an image, a directory, or a GeoTIFF's URL")
    add("--out", required=True, type=Path, metavar="DIR", help="output directory of the maps")
    add_model_arguments(parser)
    add("--overwrite", action="store_true", help="replace existing files, but never an input")
    add("--average-views", action="store_true", help="test-time augmentation (TTA), 8 symmetries")
    add("--precision", choices=PRECISIONS, default="auto", help="of a network's matrix products")
    add_bands_argument(parser)
    add("--aoi", type=parse_aoi, metavar="FILE|W,S,E,N", help="area of interest: polygons or a box")
    add("--object-size", metavar="LENGTH", help="lengths to detect: 30m-90m, 40m or 60-180px")
    add("--window", metavar="SIZE", help="sliding-window size, in pixels (512) or metres (500m)")
    add("--overlay", action="store_true", help="also write the image with the objects' polygons")
    add("--stages", action="store_true", help="also draw a low-rank model's intermediate maps")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
    add = parser.add_argument_group("objects").add_argument
    add("--polygons", action="store_true", help="also write a vector file for each scene")
    add(
        "--polygon-format",
        choices=("geojson", "gpkg"),
        help="GeoJSON in WGS 84 (the default), or GeoPackage in the scene's CRS",
    )
    add("--layer", type=Path, metavar="FILE", help="all scenes: .gpkg .geojson .shp .parquet .csv")
    add("--report", type=Path, metavar="FILE.html", help="page to review and label objects")
    add("--zones", type=Path, metavar="FILE", help="polygons to count by, in DIR/counts.csv")
    add("--zone-field", metavar="NAME", help="the attribute that names each zone")
    add(
        "--threshold",
        type=float,
        metavar="P",
        help="score threshold of an object (default: 0.85, or 0.5 for an adapted model); with a "
        "sliding window and no search, of a pixel (default: 0.5)",
    )
    add("--min-area", type=float, default=0.0, metavar="M2", help="drop smaller objects")


def add_model_arguments(parser: ArgumentParser) -> None:
    """Define --model and --backbone-weights."""
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME|FILE",
        help=f"{', '.join(SHIPPED_MODELS)}, a file, or hf://OWNER/NAME (default: %(default)s)",
    )
    parser.add_argument(
        "--backbone-weights",
        default="pretrained",
        metavar="FILE",
        help="pretrained encoder weights, in place of the download from Hugging Face",
    )


def add_bands_argument(parser: ArgumentParser) -> None:
    """Define --bands, which takes band numbers or file names."""
    parser.add_argument(
        "--bands",
        type=_parse_bands_or_files,
        default=(),
        metavar="R,G,B",
        help="band numbers (3,2,1), or names of single-band files (B04.jp2,B03.jp2,B02.jp2)",
    )


def split_bands(bands: Sequence[int | str]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Return the band numbers and the file names of --bands. At least one of the two is empty."""
    numbers = tuple(band for band in bands if isinstance(band, int))
    return numbers, tuple(band for band in bands if isinstance(band, str))


def parse_bands(text: str) -> tuple[int, ...]:
    """Parse comma-separated band numbers, for argparse."""
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ArgumentTypeError(f"expected band numbers, such as 3,2,1, got {text!r}") from None


def run(arguments: Namespace) -> int:
    """Run the batch. The exit status is 1 if any image failed."""
    from tqdm import tqdm

    from pdfnet_jax.inference.jobs import plan_jobs
    from pdfnet_jax.progress import create_progress_bar

    run_batch = _select_runner(arguments)
    options = _build_options(arguments)
    jobs = plan_jobs(arguments.inputs, arguments.out, options)

    from pdfnet_jax.inference.batch import JobStatus

    enable_compilation_cache()
    detector = pdfnet_jax.load(
        arguments.model,
        average_views=arguments.average_views,
        backbone_weights=arguments.backbone_weights,
        precision=arguments.precision,
    )
    if options.stages and not detector.stages:
        raise InputError(f"--stages requires a low-rank model, got {arguments.model}")
    results_by_job = {}
    progress = create_progress_bar(
        run_batch(detector, jobs), description="batch", unit="image", total=len(jobs)
    )
    for result in progress:
        results_by_job[result.job] = result
        if result.error:
            with tqdm.external_write_mode(sys.stderr):
                print_error(result.error, arguments)
    results = [results_by_job[job] for job in jobs]
    counts = Counter(result.status for result in results)
    if counts[JobStatus.OUTSIDE_AOI] == len(jobs):
        raise InputError(f"{jobs[0].image}: --aoi intersects neither this nor any other input")

    if options.needs_detections and any(result.objects is not None for result in results):
        from pdfnet_jax.reporting.summaries import write_summaries

        _print_object_counts(results, write_summaries(detector, results, options))
        for path in options.summary_paths:
            print(f"Wrote {path}")
    if counts[JobStatus.FAILED] < len(jobs):
        skipped = {JobStatus.UP_TO_DATE: "already current", JobStatus.OUTSIDE_AOI: "outside --aoi"}
        notes = "".join(f"; {counts[key]} {text}" for key, text in skipped.items() if counts[key])
        print(f"Wrote {counts[JobStatus.WRITTEN]} of {len(jobs)} maps to {arguments.out}{notes}")
    return 1 if counts[JobStatus.FAILED] else 0


def _parse_bands_or_files(text: str) -> tuple[int, ...] | tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    return names if all(re.search("[A-Za-z]", name) for name in names) else parse_bands(text)


def parse_aoi(text: str) -> Path | tuple[float, ...]:
    """Parse a vector file's path or a box, for argparse."""
    if Path(text).is_file():
        return Path(text)
    with suppress(ValueError):
        if len(box := tuple(map(float, text.split(",")))) == 4:
            return box
    raise ArgumentTypeError(f"expected a file or a box of west,south,east,north, got {text!r}")


def _build_options(arguments: Namespace) -> "PredictOptions":
    from pdfnet_jax.inference.jobs import PredictOptions, validate_object_filters
    from pdfnet_jax.inference.planning import parse_object_size
    from pdfnet_jax.io.provenance import compute_short_hash

    validate_object_filters(arguments.threshold, arguments.min_area)
    if arguments.object_size is not None:
        parse_object_size(arguments.object_size)  # Report a typo once, before any work.
    bands, band_files = split_bands(arguments.bands)
    if arguments.zone_field and not arguments.zones:
        raise InputError("--zone-field requires --zones")
    return PredictOptions(
        model_name=_get_model_name(arguments.model),
        model_file_hash=compute_short_hash(resolve_model_path(arguments.model).read_bytes()),
        average_views=arguments.average_views,
        precision=arguments.precision,
        bands=bands,
        band_files=band_files,
        window=arguments.window,
        object_size=arguments.object_size,
        aoi=arguments.aoi,
        polygon_format=arguments.polygon_format or ("geojson" if arguments.polygons else None),
        threshold=arguments.threshold,
        min_area=arguments.min_area,
        overlay=arguments.overlay,
        stages=arguments.stages,
        layer=arguments.layer,
        report=arguments.report,
        zones=arguments.zones,
        zone_field=arguments.zone_field,
        counts=arguments.out / "counts.csv" if arguments.zones else None,
        overwrite=arguments.overwrite,
    )


def _get_model_name(model: str) -> str:
    """Return `model` without a local directory, which a shared report should not reveal."""
    return Path(model).name if Path(model).exists() else model


def _select_runner(arguments: Namespace) -> Callable:
    """Return the batch runner. For Dask workers, also make the paths in `arguments` absolute."""
    if not arguments.scheduler:
        from pdfnet_jax.inference.batch import run_jobs

        return run_jobs
    from pdfnet_jax.inference.dask_cluster import run_jobs_on_cluster

    def to_absolute(value: Any) -> Any:
        is_path = isinstance(value, str | Path) and Path(value).exists()
        return type(value)(Path(value).absolute()) if is_path else value

    if not arguments.inputs:
        arguments.bands = tuple(map(to_absolute, arguments.bands))
    arguments.inputs = list(map(to_absolute, arguments.inputs))
    arguments.out, arguments.aoi = arguments.out.absolute(), to_absolute(arguments.aoi)
    return partial(run_jobs_on_cluster, arguments.scheduler)


def _print_object_counts(results: "Sequence[JobResult]", merged_count: int) -> None:
    counts = {r.job.name: len(r.objects) for r in results if r.objects is not None}
    if 1 < len(counts) <= _MAX_LISTED_SCENES:
        for name, count in counts.items():
            print(f"{count:>7,}  {escape_unprintable(name)}")
    message = (
        f"Found {format_count(merged_count, 'object')} in {format_count(len(counts), 'scene')}"
    )
    if duplicate_count := sum(counts.values()) - merged_count:
        message += f"; merged {format_count(duplicate_count, 'duplicate')} of overlapping scenes"
    print(message)
