"""Orbax checkpoints of host arrays, which restore on any number of devices."""

from pathlib import Path
from typing import Any, NamedTuple

import orbax.checkpoint as ocp

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.buckets import (
    Location,
    is_remote,
    read_if_exists,
    translate_bucket_errors,
    write_file,
)
from pdfnet_jax.models.network import Params
from pdfnet_jax.train.step import TrainState

_COMMIT_FILENAME = "commit_success.txt"  # Orbax's marker of a complete checkpoint in a bucket.
_LEGACY_POINTER_FILENAME = "newest-checkpoint.txt"


class BestModel(NamedTuple):
    """The trainable parameters, or their average, with the best validation S-measure."""

    step: int
    s_measure: float
    trainable: Params


class Checkpoint(NamedTuple):
    """The state that a run needs to resume."""

    state: TrainState
    best_model: BestModel
    elapsed_seconds: float


class CheckpointStore:
    """The latest checkpoint in a local or `gs://` directory. Only the primary process opens one."""

    def __init__(self, directory: Location) -> None:
        single_process_options = ocp.options.MultiprocessingOptions(
            primary_host=0, active_processes={0}, barrier_sync_key_prefix="primary"
        )
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(1),
            create=False,
            enable_async_checkpointing=False,
            # In a bucket, cleanup would delete a checkpoint that was copied without its marker.
            cleanup_tmp_directories=not is_remote(directory),
            multiprocessing_options=single_process_options,
        )
        with translate_bucket_errors(directory):
            if is_remote(directory):
                _migrate_legacy_checkpoints(directory)
            else:
                (directory := Path(directory).resolve()).mkdir(parents=True, exist_ok=True)
            self._manager = ocp.CheckpointManager(directory, options=options)

    @property
    def latest_step(self) -> int | None:
        """The step of the latest checkpoint, or None if there is none."""
        return self._manager.latest_step()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Save `checkpoint`. The previous one is deleted only after this one is committed."""
        if (step := int(checkpoint.state.step)) == self.latest_step:
            return
        save_args = ocp.args.StandardSave(_to_stored_tree(checkpoint))
        try:
            self._manager.save(step, args=save_args, force=True)
        except Exception as error:  # Orbax wraps write errors in plain exceptions.
            cause = str(error).partition(" [")[0]
            raise InputError(f"{self._manager.directory}: cannot be written: {cause}") from error

    def restore_checkpoint(self, template: Checkpoint) -> Checkpoint:
        """Restore the latest checkpoint, which must have the structure and shapes of `template`."""
        step, restore_args = self.latest_step, ocp.args.StandardRestore(_to_stored_tree(template))
        try:
            tree = self._manager.restore(step, args=restore_args)
        except Exception as error:  # Orbax wraps read errors in plain exceptions.
            raise InputError(
                f"{self._manager.directory / str(step)}: the checkpoint cannot be read: {error}"
            ) from error
        return _from_stored_tree(tree)

    def close(self) -> None:
        """Close the Orbax checkpoint manager."""
        self._manager.close()


def _to_stored_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    """Convert to the tree that Orbax stores. Its keys are a file format, and must not change."""
    state, best_model, elapsed_seconds = checkpoint
    return {
        "state": {
            "step": state.step,
            "trainable": state.trainable,
            "frozen": state.frozen,
            "optimizer_state": state.optimizer_state,
            **({} if state.ema is None else {"ema": state.ema}),
        },
        "best": {
            "step": best_model.step,
            "s_measure": best_model.s_measure,
            "trainable": best_model.trainable,
        },
        "seconds": elapsed_seconds,
    }


def _from_stored_tree(tree: dict[str, Any]) -> Checkpoint:
    state, best = tree["state"], tree["best"]
    return Checkpoint(
        TrainState(
            state["step"],
            state["trainable"],
            state["frozen"],
            state["optimizer_state"],
            state.get("ema"),
        ),
        BestModel(best["step"], best["s_measure"], best["trainable"]),
        tree["seconds"],
    )


def _migrate_legacy_checkpoints(directory: Location) -> None:
    """Replace the pointer file of release 0.1, which names the complete upload, by a marker."""
    pointer_path = directory.parent / _LEGACY_POINTER_FILENAME
    if latest_step := read_if_exists(pointer_path):
        for step_directory in directory.iterdir():
            if step_directory.name == str(int(latest_step)):
                write_file(step_directory / _COMMIT_FILENAME, b"")
            else:
                (step_directory / _COMMIT_FILENAME).unlink(missing_ok=True)
        pointer_path.unlink()
