"""The outputs that contain the objects of a whole batch: a layer, zone counts and a report."""

import csv
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from pdfnet_jax.detection.merge import merge_scenes
from pdfnet_jax.detection.table import ObjectTable, write_object_table
from pdfnet_jax.detection.zones import assign_zones, count_by_zone
from pdfnet_jax.errors import InputError
from pdfnet_jax.inference.batch import JobResult, JobStatus
from pdfnet_jax.inference.detector import Detector
from pdfnet_jax.inference.jobs import Job, PredictOptions
from pdfnet_jax.io.output import is_equivalent, open_output
from pdfnet_jax.io.provenance import Provenance, compute_short_hash
from pdfnet_jax.reporting.detection_report import render_detection_report
from pdfnet_jax.text import escape_formula, escape_unprintable

logger = logging.getLogger(__name__)

SceneTables = Mapping[Job, ObjectTable]
SummaryWriter = Callable[[Path, SceneTables, ObjectTable], None]


def write_summaries(
    detector: Detector, results: Sequence[JobResult], options: PredictOptions
) -> int:
    """Write the requested summaries, and return the number of objects after merging.

    Without `overwrite`, a summary is replaced only if it is exactly that of the scenes that were
    already up to date. So a batch that had failed scenes can be completed.
    """
    tables = {result.job: result.objects for result in results if result.objects is not None}
    plain_jobs = [job for job, objects in tables.items() if not objects.is_on_earth]
    if 0 < len(plain_jobs) < len(tables):
        if options.summary_paths:
            raise InputError(
                f"{plain_jobs[0].image}: has no CRS on Earth, so it cannot share "
                f"{options.summary_paths[0]} with scenes that have one"
            )
        georeferenced = [objects for objects in tables.values() if objects.is_on_earth]
        return len(merge_scenes(georeferenced)) + sum(len(tables[job]) for job in plain_jobs)

    jobs = [result.job for result in results if result.status != JobStatus.OUTSIDE_AOI]
    previous_tables = {
        result.job: result.objects
        for result in results
        if result.status == JobStatus.UP_TO_DATE and result.objects is not None
    }
    objects = _merge_tables(tables)
    if options.zones and len(objects) and not any(objects["zone"]):
        logger.warning(f"{options.zones}: no object is in any of the `zones`")
    writers: dict[Path | None, SummaryWriter] = {
        options.layer: _write_layer,
        options.counts: _write_counts,
        options.report: partial(_write_report, detector, jobs),
    }
    for path in options.summary_paths:
        is_previous = partial(_is_summary_of, previous_tables, writers[path], path)
        with open_output(
            path, overwrite=options.overwrite, is_replaceable=is_previous
        ) as temporary:
            writers[path](temporary, tables, objects)
    return len(objects)


def _merge_tables(tables: SceneTables) -> ObjectTable:
    objects, zones = merge_scenes(list(tables.values())), next(iter(tables)).options.zone_polygons
    # Joining the pieces of an object moves its centroid, possibly into another zone.
    return assign_zones(objects, zones) if zones else objects


def _write_counts(path: Path, tables: SceneTables, objects: ObjectTable) -> None:
    zones = next(iter(tables)).options.zone_polygons
    assert zones
    tables_by_name = {escape_unprintable(job.name): table for job, table in tables.items()}
    # With a byte order mark, spreadsheets read the names as UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["zone", "class", "scene", "count"])
        for *names, count in count_by_zone(objects, tables_by_name, zones):
            writer.writerow([*map(escape_formula, names), count])


def _write_layer(path: Path, tables: SceneTables, objects: ObjectTable) -> None:
    scene_names = [job.name for job in tables]
    columns = zip(*(job.build_provenance(path) for job in tables), strict=True)
    hashes = (compute_short_hash(repr((column, scene_names))) for column in columns)
    write_object_table(path, objects, Provenance(*hashes))


def _write_report(
    detector: Detector, jobs: Sequence[Job], path: Path, tables: SceneTables, objects: ObjectTable
) -> None:
    failed_names = [job.name for job in jobs if job not in tables]
    path.write_text(render_detection_report(detector, tables, objects, failed_names), "utf-8")


def _is_summary_of(
    tables: SceneTables, write_summary: SummaryWriter, summary_path: Path, existing_path: Path
) -> bool:
    """Return whether `existing_path`, the summary or one of its sidecars, is that of `tables`."""
    if not tables:
        return False
    with tempfile.TemporaryDirectory() as directory:
        write_summary(Path(directory, summary_path.name), tables, _merge_tables(tables))
        return is_equivalent(Path(directory, existing_path.name), existing_path)
