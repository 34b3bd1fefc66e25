"""The run directory: its layout, lock, stored config and metrics log."""

import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from pdfnet_jax.config import ConfigDict
from pdfnet_jax.data.batches import TrainingData
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.buckets import (
    BucketLock,
    BucketMirror,
    Location,
    is_remote,
    read_if_exists,
    to_location,
    write_file,
)
from pdfnet_jax.io.output import write_output
from pdfnet_jax.models.model_file import ModelFile, read_model_file
from pdfnet_jax.models.registry import find_changed_sources
from pdfnet_jax.train import distributed
from pdfnet_jax.train.recipe import (
    MODEL_FILENAME,
    UNNAMED_STAGE,
    Recipe,
    is_generated_recipe,
    load_config,
    serialize_recipe,
)
from pdfnet_jax.train.run_config import LENGTH_KEYS, Config, get_run_identity

MANIFEST_FILENAME = "training-pairs.json"
UPLOAD_INTERVAL_SECONDS = 30.0  # Objects cannot be appended to, so each upload is the whole log.
_CONFIG_FILENAME = "config.toml"
_LOCK_FILENAME = ".lock"

MetricsRecord = dict[str, Any]
"""One line of `metrics.jsonl`: the step and its metrics."""


def format_resume_command(root: str | os.PathLike) -> str:
    """Return the shell command that resumes the run in `root` from its stored config."""
    config_path = os.fspath(epath.Path(root) / _CONFIG_FILENAME)
    arguments = ["--config", config_path, "--workdir", os.fspath(root)]
    return f"python -m pdfnet_jax.train {shlex.join(arguments)}"


def read_latest_model(root: str | os.PathLike) -> ModelFile | None:
    """Read the model file of the run in `root`, or return None if it has no readable one."""
    with closing(Workdir(root)) as workdir, suppress(InputError):
        if (path := workdir.fetch_file(MODEL_FILENAME)).exists():
            return read_model_file(path)
    return None


class Workdir:
    """A local or `gs://` run directory.

    Attributes:
        root: The run directory.
        local_root: Where the model and the logs are written: `root`, or its local mirror.
    """

    def __init__(self, root: str | os.PathLike) -> None:
        self.root = to_location(root)
        self._mirror = BucketMirror(root) if is_remote(root) else None
        self.local_root = self._mirror.local if self._mirror else Path(root)
        self.model_path = self.local_root / MODEL_FILENAME
        self.tensorboard_directory = self.local_root / "tensorboard"
        self._metrics_path = self.local_root / "metrics.jsonl"
        self.checkpoint_directory = self.root / "checkpoints"
        self.curves_path = self.root / "curves.png"
        self.config_path = self.root / _CONFIG_FILENAME
        self._manifest_path = self.root / MANIFEST_FILENAME
        self._lineage_path = self.root / "origin.json"
        self._bucket_lock = BucketLock(self.root / _LOCK_FILENAME) if self._mirror else None
        self._last_upload_time = time.monotonic()

    def require_shared_storage(self) -> None:
        """Require all hosts to share the directory, so that any of them can resume as primary."""
        distributed.require_shared_directory(self.root, "use a network file system or gs://")

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Lock the directory against other runs. A killed run's stale lock is taken over."""
        lock = self._bucket_lock or filelock.FileLock(self.local_root / _LOCK_FILENAME, timeout=0)
        try:
            lock.acquire()
        except TimeoutError:
            raise InputError(f"{self.root}: is locked by another run") from None
        try:
            for path in (self.model_path, self._metrics_path):
                self.fetch_file(path.name)
            yield
        finally:
            lock.release()

    def has_single_run(self) -> bool:
        """Return whether the directory contains a run without stages."""
        return bool(read_if_exists(self._manifest_path) and read_if_exists(self.config_path))

    def has_staged_run(self) -> bool:
        """Return whether the directory contains a run with stages."""
        return is_generated_recipe(read_if_exists(self.config_path) or b"")

    def initialize_run(self, config: Config, data: TrainingData, lineage: ConfigDict) -> None:
        """Write the files of a new run. They replace only those of a run that saved no model."""
        is_aborted_run = read_if_exists(self._manifest_path) and not self.model_path.exists()
        if not is_aborted_run:
            self.require_absent_files(
                self.model_path,
                self.config_path,
                self._lineage_path,
                self._metrics_path,
                self.curves_path,
            )
        manifest = {
            "sha256": data.sha256,
            "train": [example.name for example in data.train],
            "validation": [example.name for example in data.validation],
        }
        write_file(self._manifest_path, json.dumps(manifest, indent=1).encode())
        write_file(self._lineage_path, json.dumps(lineage, indent=1).encode())
        write_output(self._metrics_path, b"")
        self.write_config({UNNAMED_STAGE: config})

    def resume_run(
        self, config: Config, data: TrainingData, step: int, *, extend: bool, is_stage: bool
    ) -> None:
        """Verify that `config` and `data` match the stored run, and truncate its log at `step`."""
        stored = get_run_identity(load_config(str(self.config_path)), is_stage=is_stage)
        requested = get_run_identity(config, is_stage=is_stage)
        self.require_same_identity(stored, requested, extend=extend)
        if keys := find_changed_sources(self.read_lineage(), config.get_source_hashes()):
            raise InputError(
                f"{self.root}: the source code of {' and '.join(keys)} has changed since this run "
                "started; restore it, or choose another `workdir`"
            )
        if json.loads(read_if_exists(self._manifest_path) or b"{}").get("sha256") != data.sha256:
            raise InputError(
                f"{self.root}: contains a different run (the images or masks have changed); "
                "choose another `workdir`"
            )
        path = self._metrics_path
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        valid_lines = [
            line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= step
        ]
        if valid_lines != lines:
            write_output(path, b"".join(valid_lines))
        if requested != stored:
            self.write_config({UNNAMED_STAGE: config})

    def require_absent_files(self, *paths: Location) -> None:
        """Raise `InputError` if any of `paths` exists, or if there is a run with stages."""
        if self.has_staged_run():
            raise self.create_mismatch_error(["it has stages"])
        for path in paths:
            if read_if_exists(path) is not None:
                raise InputError(
                    f"{self.root / path.name}: exists, with no checkpoint to resume from; "
                    "choose another `workdir`"
                )

    def require_same_identity(
        self, stored: ConfigDict, requested: ConfigDict, *, extend: bool, stage: str = ""
    ) -> None:
        """Raise `InputError` if two results of `get_run_identity` differ.

        Args:
            stored: The identity of the run in the directory.
            requested: The identity of the run to resume.
            extend: Whether `train.steps` or `train.epochs` may increase.
            stage: The stage name, for the error message.
        """
        extended_keys = [key for key in LENGTH_KEYS if requested[key] > stored[key]]
        prefix = f"stages.{stage}." if stage else ""
        differences = [
            f"{prefix}{key} was {stored[key]!r} and is {value!r}"
            for key, value in requested.items()
            if value != stored[key] and not (key in extended_keys and extend)
        ]
        if extended_keys and not extend and len(differences) == 1:
            raise self.create_mismatch_error(
                differences, "set `extend`, which rescales the learning rate schedule, or "
            )
        if differences:
            raise self.create_mismatch_error(differences)

    def create_mismatch_error(self, differences: list[str], hint: str = "") -> InputError:
        """Return the error for a directory that contains a different run."""
        return InputError(
            f"{self.root}: contains a different run ({'; '.join(differences)}); {hint}choose "
            f"another `workdir`, or resume that run with: {format_resume_command(self.root)}"
        )

    def write_config(self, recipe: Recipe) -> None:
        """Write `recipe` as the directory's `config.toml`."""
        write_file(self.config_path, serialize_recipe(recipe))

    def read_lineage(self) -> ConfigDict:
        """Read the lineage that `initialize_run` stored."""
        return json.loads(read_if_exists(self._lineage_path) or b"{}")

    def append_metrics(self, record: MetricsRecord) -> None:
        """Append `record` to the metrics log, and upload the log periodically."""
        with self._metrics_path.open("a") as file:
            print(json.dumps(record), file=file)
        if time.monotonic() > self._last_upload_time + UPLOAD_INTERVAL_SECONDS:
            with suppress(InputError):  # A failed upload is fatal only at a checkpoint.
                self.upload_changes()

    def read_metrics(self) -> list[MetricsRecord]:
        """Read all records of the metrics log."""
        lines = self._metrics_path.read_text().splitlines() if self._metrics_path.exists() else []
        return list(map(json.loads, lines))

    def upload_changes(self) -> None:
        """Upload the model and the logs if the directory is remote.

        Raises:
            InputError: If the upload fails, or if another run has taken the lock over.
        """
        if self._bucket_lock and self._bucket_lock.is_lost:
            raise InputError(f"{self.root}: lost the lock to another run during an outage")
        if self._mirror:
            self._last_upload_time = time.monotonic()
            self._mirror.push()

    def fetch_file(self, relative_path: str) -> Path:
        """Return the local path of a file, after downloading it if needed. It may not exist."""
        if self._mirror:
            self._mirror.pull(relative_path)
        return self.local_root / relative_path

    def close(self) -> None:
        """Delete the local mirror, if there is one."""
        if self._mirror:
            self._mirror.close()
