"""Runs the jobs of a batch, in threads that overlap file I/O with the model."""

import enum
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from pdfnet_jax.concurrency import get_thread_count, map_in_threads
from pdfnet_jax.errors import InputError, OutputExistsError, OutsideAOIError
from pdfnet_jax.geo.arrays import SaliencyMap
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import Window, get_full_window
from pdfnet_jax.inference.detector import Detector, plan_scene
from pdfnet_jax.inference.jobs import OUTPUT_SUFFIXES, Job, resolve_job_paths
from pdfnet_jax.inference.pipeline import (
    ScenePrediction,
    bind_predictor,
    detect_components,
    predict_scene,
)
from pdfnet_jax.inference.planning import TilingPlan
from pdfnet_jax.inference.sliding_window import PredictWindows
from pdfnet_jax.inference.visualization import draw_scene_overlay, draw_stage_sheet
from pdfnet_jax.io.images import encode_png
from pdfnet_jax.io.output import open_output, write_output
from pdfnet_jax.io.provenance import read_provenance
from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.io.saliency_maps import open_map, read_detections_text, write_map
from pdfnet_jax.progress import create_progress_bar
from pdfnet_jax.text import escape_unprintable

if TYPE_CHECKING:  # These load GDAL, which is slow and which plain images do not need.
    from pdfnet_jax.detection.detections import Detections
    from pdfnet_jax.detection.table import ObjectTable

logger = logging.getLogger(__name__)

LogOnce = Callable[[object, str], None]
"""Logs a message, unless one with the same key has been logged."""

PredictorFactory = Callable[[TilingPlan], PredictWindows]


class JobStatus(enum.Enum):
    """How a job ended."""

    WRITTEN = enum.auto()
    UP_TO_DATE = enum.auto()
    OUTSIDE_AOI = enum.auto()
    FAILED = enum.auto()


class JobResult(NamedTuple):
    """A job's status, with its objects if any output needs them, or with its error."""

    job: Job
    status: JobStatus
    objects: "ObjectTable | None" = None
    error: Exception | None = None


def run_jobs(detector: Detector, jobs: Sequence[Job]) -> Iterator[JobResult]:
    """Write the outputs that are not up to date. A failed job does not stop the others."""
    run = partial(run_job, detector, protected_paths=resolve_job_paths(jobs), log=create_log_once())
    remaining = iter(jobs)
    for result in map(run, remaining):  # The first prediction compiles the model, for all threads.
        yield result
        if result.status == JobStatus.WRITTEN:
            break
    pending = list(remaining)
    # A large scene has threads of its own, and several at once would multiply the memory.
    yield from (run(job) for job in pending if job.is_large)
    small_jobs = [job for job in pending if not job.is_large]
    yield from map_in_threads(run, small_jobs, thread_count=get_thread_count() + detector.capacity)


def run_job(
    detector: Detector,
    job: Job,
    protected_paths: set[Path],
    log: LogOnce,
    create_predictor: PredictorFactory | None = None,
) -> JobResult:
    """Write the outputs of one job that are not up to date.

    Args:
        detector: The model.
        job: The job.
        protected_paths: Resolved paths that the cleanup of stale outputs must not delete.
        log: Receives messages on how the scene is read and tiled.
        create_predictor: Predicts the windows elsewhere, as on a cluster, in place of `detector`.
    """
    if job.header_error:
        return JobResult(job, JobStatus.FAILED, error=job.header_error)
    pending_paths: list[Path] = []
    try:
        pending_paths += [path for path in job.output_paths if not job.is_up_to_date(path)]
        if not pending_paths and not job.options.needs_detections:
            return JobResult(job, JobStatus.UP_TO_DATE)
        description = escape_unprintable(job.name)
        with (
            open_job_scene(detector, job) as scene,
            create_progress_bar(description=description, unit="window", total=0) as progress_bar,
        ):
            _validate_vector_files(job, scene)
            factory = create_predictor or partial(bind_predictor, detector.predictor, scene)
            writer = _JobWriter(detector, job, scene, factory, progress_bar, log)
            objects = writer.write_outputs(pending_paths, protected_paths)
    except OutsideAOIError:
        return JobResult(job, JobStatus.OUTSIDE_AOI)
    except (InputError, OSError) as error:
        # The workers of a killed Dask client finish their tasks, and may have written this file.
        if isinstance(error, OutputExistsError) and any(map(job.is_up_to_date, pending_paths)):
            return run_job(detector, job, protected_paths, log, create_predictor)
        return JobResult(job, JobStatus.FAILED, error=error)
    return JobResult(job, JobStatus.WRITTEN if pending_paths else JobStatus.UP_TO_DATE, objects)


def open_job_scene(detector: Detector, job: Job) -> AbstractContextManager[Scene]:
    """Open a job's image with its bands and its AOI."""
    options = job.options
    return open_scene(job.image, bands=options.bands, band_config=detector.sensor, aoi=options.aoi)


def create_log_once() -> LogOnce:
    """Return a function that logs only the first message for each key."""
    logged_keys: set[object] = set()

    def log_once(key: object, message: str) -> None:
        if key not in logged_keys:
            logged_keys.add(key)
            logger.info(message)

    return log_once


@dataclass(frozen=True)
class _JobWriter:
    detector: Detector
    job: Job
    scene: Scene
    create_predictor: PredictorFactory
    progress_bar: tqdm
    log: LogOnce

    def write_outputs(
        self, pending_paths: list[Path], protected_paths: set[Path]
    ) -> "ObjectTable | None":
        job, options = self.job, self.job.options
        needs_objects = options.needs_detections or job.overlay_path in pending_paths
        map_plan, object_plan = (
            plan_scene(
                self.detector, self.scene, options.window, options.object_size, needs_detections=x
            )
            for x in (False, needs_objects)
        )
        detections = None
        if job.map_path in pending_paths:
            read_map, detections = self._predict_scene(map_plan)
            if detections is None and object_plan.sizes:  # A small plain image's map is one call.
                detections = self._predict_scene(object_plan).detections
            blocks = read_map(get_full_window(self.scene.shape))
            provenance = str(job.build_provenance(job.map_path))
            detections_text = "" if detections is None else detections.to_text()
            with open_output(job.map_path, overwrite=options.overwrite) as path:
                write_map(path, blocks, self.scene, provenance, detections_text)
                _remove_stale_outputs(job, protected_paths)
        if job.stages_path in pending_paths:
            assert self.detector.stages
            window_size, input_size = map_plan.window_sizes[0], self.detector.size
            sheet = draw_stage_sheet(self.detector.stages, self.scene, window_size, input_size)
            self._write_image(job.stages_path, sheet)
        if not needs_objects:
            return None
        detections = self._load_detections(object_plan) if detections is None else detections
        return self._write_objects(detections, pending_paths)

    def _predict_scene(self, plan: TilingPlan) -> ScenePrediction:
        summaries = {
            self.scene.band_summary: self.scene.band_summary,
            bool(plan.sizes): plan.format_summary(self.scene),
        }
        for key, summary in summaries.items():
            if summary:
                self.log(key, f"{self.job.image}: {summary}")
        self.progress_bar.total += plan.count_windows(self.scene.shape)
        predict = partial(_track_progress, self.create_predictor(plan), self.progress_bar)
        threshold = self.job.options.threshold
        return predict_scene(predict, self.scene, plan, self.detector.kind, threshold)

    def _load_detections(self, plan: TilingPlan) -> "Detections":
        """Return the detections of an up-to-date map, without running the model if possible."""
        if not plan.sizes:
            with open_map(self.job.map_path) as (_, blocks):
                return detect_components(blocks, self.job.options.threshold)
        from pdfnet_jax.detection.detections import Detections

        if text := read_detections_text(self.job.map_path):
            return Detections.from_text(text)
        detections = self._predict_scene(plan).detections
        assert detections is not None
        return detections

    def _write_objects(self, detections: "Detections", pending_paths: list[Path]) -> "ObjectTable":
        from pdfnet_jax.detection.table import build_object_table, write_object_table
        from pdfnet_jax.detection.zones import assign_zones

        job = self.job
        objects = build_object_table(
            detections, self.scene, job.name, min_area=job.options.min_area
        )
        if zones := job.options.zone_polygons:
            objects = assign_zones(objects, zones)
        if job.polygons_path in pending_paths:
            with open_output(job.polygons_path, overwrite=job.options.overwrite) as path:
                write_object_table(path, objects, job.build_provenance(job.polygons_path))
        if job.overlay_path in pending_paths:
            with open_map(job.map_path) as (_, blocks):
                overlay = draw_scene_overlay(self.scene, blocks, objects.in_pixels)
            self._write_image(job.overlay_path, np.asarray(overlay))
        return objects

    def _write_image(self, path: Path, pixels: np.ndarray) -> None:
        content = encode_png(pixels, str(self.job.build_provenance(path)))
        write_output(path, content, overwrite=self.job.options.overwrite)


def _validate_vector_files(job: Job, scene: Scene) -> None:
    zones = job.options.zone_polygons
    if zones and zones.in_wgs84 is None and scene.earth_georeference:
        raise InputError(
            f"{job.options.zones}: invalid `zones`: its coordinates have no CRS on Earth, "
            f"so it cannot be projected onto {job.image}"
        )
    alternatives = {
        job.polygons_path: "`polygon_format` gpkg",
        job.options.layer: "a .gpkg `layer`",
    }
    for path, alternative in alternatives.items():
        if path and path.suffix.lower() == ".geojson" and not scene.earth_georeference:
            raise InputError(
                f"{job.image}: has no CRS on Earth, which GeoJSON requires; "
                f"{alternative} keeps the image's own coordinates"
            )


def _remove_stale_outputs(job: Job, protected_paths: set[Path]) -> None:
    """Delete only what was derived from the previous map: users' labels have such names too."""
    if not (job.options.overwrite and job.map_path.exists()):
        return
    old_provenance, new_provenance = (
        read_provenance(job.map_path),
        job.build_provenance(job.map_path),
    )
    for path in map(job.get_output_path, OUTPUT_SUFFIXES):
        is_protected = path not in job.output_paths and path.resolve() in protected_paths
        if path == job.map_path or not path.exists() or is_protected:
            continue
        if new_provenance.has_same_map(provenance := read_provenance(path)):
            continue
        if old_provenance and old_provenance.has_same_map(provenance):
            path.unlink()
        elif path not in (*job.output_paths, *map(job.get_output_path, (".png", ".tif"))):
            logger.warning(f"{path}: does not match the new map; kept, since it may be user data")


def _track_progress(
    predict: PredictWindows, progress_bar: tqdm, windows: Iterable[Window]
) -> Iterator[SaliencyMap]:
    if isinstance(windows, Sized):  # The plan's total lacks the second stage's crops.
        progress_bar.total = max(progress_bar.total, progress_bar.n + len(windows))
    for saliency in predict(windows):
        progress_bar.update()
        yield saliency
