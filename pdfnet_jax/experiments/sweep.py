"""Sweeps: one resumable run per combination of overrides and seed, and their comparison."""

import itertools
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pdfnet_jax.data.pairs import Pair, hash_pairs
from pdfnet_jax.data.sources import DataConfig, get_test_pairs, open_source
from pdfnet_jax.errors import InputError
from pdfnet_jax.evaluation.datasets import Dataset, attach_published_metrics
from pdfnet_jax.evaluation.layout import split_model_name
from pdfnet_jax.evaluation.model_scoring import score_model_cached
from pdfnet_jax.experiments.ablations import FULL_VARIANT, build_variant_config
from pdfnet_jax.io.mask_encoding import MaskEncoding
from pdfnet_jax.io.provenance import compute_short_hash
from pdfnet_jax.metrics.comparison import RunScores, compare_methods
from pdfnet_jax.models.weights import resolve_model_path
from pdfnet_jax.reporting.columns import select_columns
from pdfnet_jax.reporting.comparison import Comparison
from pdfnet_jax.train.loop import TrainOptions
from pdfnet_jax.train.recipe import MODEL_FILENAME, Recipe, load_recipe
from pdfnet_jax.train.run_config import Config
from pdfnet_jax.train.stages import train_recipe

logger = logging.getLogger(__name__)

ConfigSource = str | os.PathLike | Mapping[str, Any]
Grid = Mapping[str, Sequence[Any]]

_SCORES_DIRECTORY = "test-scores"
_MAX_DIRECTORY_NAME_LENGTH = 120


@dataclass(frozen=True)
class SweepRun:
    """One training run of a sweep.

    Attributes:
        method: The table row, which the seeds of one combination share.
        directory: The run directory, relative to the sweep's.
        recipe: The training stages.
    """

    method: str
    directory: Path
    recipe: Recipe

    @property
    def config(self) -> Config:
        """The config of the last stage, which writes the model."""
        return list(self.recipe.values())[-1]


def run_sweep(
    config: ConfigSource,
    workdir: str | os.PathLike,
    *,
    data: str | os.PathLike = "",
    overrides: Sequence[str] = (),
    grid: Grid | None = None,
    seeds: Sequence[int] = (),
    name: str = "",
    baselines: Sequence[str | os.PathLike] = (),
    columns: Sequence[str] = (),
) -> Comparison:
    """Train every combination of `grid` with every seed, and compare them on the test split.

    The same call resumes an interrupted sweep. Added values or seeds train only the new runs.

    Args:
        config: A preset, a TOML file, or a dict of config keys.
        workdir: The local parent of the run directories.
        data: A directory, zip archive or TFDS build with a test split. By default, the config's.
        overrides: Each is `KEY=VALUE`, and applies to all runs.
        grid: The values of each config key, such as `{"train.learning_rate": [1e-3, 1e-4]}`.
        seeds: The values of train.seed, over which the metrics are averaged.
        name: The prefix of each row's name.
        baselines: Shipped models or model files to score too, each optionally as `NAME=FILE`.
        columns: The metrics of the main table.

    Returns:
        The results, for `pdfnet_jax.reporting.latex.to_latex`.

    Raises:
        InputError: Before any training, if a config is invalid or the data has no test split.
    """
    runs = plan_sweep(config, data=data, overrides=overrides, grid=grid, seeds=seeds, name=name)
    return compare_runs(runs, Path(workdir), baselines=baselines, columns=columns)


def plan_sweep(
    config: ConfigSource,
    *,
    data: str | os.PathLike = "",
    overrides: Sequence[str] = (),
    grid: Grid | None = None,
    seeds: Sequence[int] = (),
    name: str = "",
    variants: Sequence[str] = (),
) -> list[SweepRun]:
    """Return the runs of `run_sweep`. `variants` are PDF-Net's ablations, as another grid axis."""
    axes = [_format_overrides(key, values) for key, values in (grid or {}).items()]
    if data:
        overrides = [*overrides, f"data.source={json.dumps(os.fspath(data), ensure_ascii=False)}"]
    runs = []
    for variant, *combination in itertools.product(dict.fromkeys(variants or [""]), *axes):
        prefixes = list(filter(None, (name, variant)))
        method = ", ".join([*prefixes, *_shorten_keys(combination)]) or FULL_VARIANT
        directory = Path(_to_directory_name(",".join([*prefixes, *sorted(combination)]) or method))
        for seed in dict.fromkeys(seeds or (None,)):
            seed_overrides = [] if seed is None else [f"train.seed={seed}"]
            recipe = load_recipe(config, [*overrides, *combination, *seed_overrides])
            recipe = {
                stage: build_variant_config(stage_config, variant or FULL_VARIANT)
                for stage, stage_config in recipe.items()
            }
            runs.append(
                SweepRun(method, directory / ("" if seed is None else f"seed{seed}"), recipe)
            )
    return runs


def compare_runs(
    runs: Sequence[SweepRun],
    workdir: Path,
    *,
    baselines: Sequence[str | os.PathLike] = (),
    columns: Sequence[str] = (),
    published: bool = False,
) -> Comparison:
    """Train or resume each run, and score it. Each distinct test split gets its own columns.

    The arguments are those of `run_sweep`. `published` adds the published results.
    """
    metric_names, _ = select_columns(columns, has_models=False)
    methods = list(dict.fromkeys(run.method for run in runs))
    baseline_paths = _resolve_baselines(baselines, methods)
    cache_directory = workdir / _SCORES_DIRECTORY
    with ExitStack() as stack:
        test_pairs = {
            data: get_test_pairs(
                stack.enter_context(open_source(data)), data.source or data.dataset
            )
            for data in dict.fromkeys(run.config.data for run in runs)
        }
        hashes = {data: hash_pairs({"test": pairs}) for data, pairs in test_pairs.items()}
        first_configs: dict[str, DataConfig] = {}
        for data, test_hash in hashes.items():
            first_configs.setdefault(test_hash, data)
        datasets = [_describe_test_split(data, test_pairs[data]) for data in first_configs.values()]
        if published:
            datasets = attach_published_metrics(datasets)

        scores: dict[str, dict[str, list[RunScores]]] = defaultdict(lambda: defaultdict(list))
        for number, run in enumerate(runs, 1):
            logger.info(f"Run {number} of {len(runs)}: {run.directory}")
            options, data = TrainOptions(), run.config.data
            train_recipe(run.recipe, workdir / run.directory, options)
            options.stop_requests.received_signal.reraise_signal()
            scores[hashes[data]][run.method].append(
                score_model_cached(
                    workdir / run.directory / MODEL_FILENAME,
                    test_pairs[data],
                    cache_directory,
                    bands=data.bands,
                    backbone_weights=run.config.train.backbone_weights,
                )
            )
        for test_hash, data in first_configs.items():
            for method, path in baseline_paths.items():
                scores[test_hash][method].append(
                    score_model_cached(path, test_pairs[data], cache_directory, bands=data.bands)
                )
    name_counts = Counter(dataset.name for dataset in datasets)
    scored = [
        replace(
            dataset,
            name=dataset.name if name_counts[dataset.name] == 1 else str(dataset.mask_directory),
            results=compare_methods(scores[test_hash]),
        )
        for dataset, test_hash in zip(datasets, first_configs, strict=True)
    ]
    return Comparison(scored, [*methods, *baseline_paths], metric_names, {})


def _format_overrides(key: str, values: Sequence[Any]) -> list[str]:
    """Return each distinct value as `KEY=VALUE`. Strings pass unchanged, as from a command line."""
    if key.split(".")[-2:] == ["train", "seed"]:
        raise InputError(f"invalid `grid`: pass the values of {key} as `seeds`")
    if isinstance(values, str) or not len(values):
        raise InputError(f"invalid `grid`: expected a list of values for {key}, got {values!r}")
    texts = (
        os.fspath(value)
        if isinstance(value, str | os.PathLike)
        else json.dumps(np.asarray(value).tolist())
        for value in values
    )
    return [f"{key}={text}" for text in dict.fromkeys(texts)]


def _shorten_keys(overrides: Sequence[str]) -> Sequence[str]:
    """Drop the section of each `KEY=VALUE`, unless two keys would then be equal."""
    shortened = [re.sub(r"^[^=]*\.", "", override) for override in overrides]
    is_unique = len({override.partition("=")[0] for override in shortened}) == len(overrides)
    return shortened if is_unique else overrides


def _to_directory_name(text: str) -> str:
    name = re.sub(r"[^\w.=,+-]|^\.", "_", text)[:_MAX_DIRECTORY_NAME_LENGTH]
    return name if name == text else f"{name}-{compute_short_hash(text)[:8]}"


def _resolve_baselines(
    baselines: Sequence[str | os.PathLike], methods: Sequence[str]
) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for baseline in baselines:
        text = os.fspath(baseline)
        name, model = split_model_name(text)
        if (method := name or text) in (*methods, *paths):
            raise InputError(f"invalid `baselines`: duplicate name {method}; write NAME=FILE")
        paths[method] = resolve_model_path(model)
    return paths


def _describe_test_split(data: DataConfig, pairs: Sequence[Pair]) -> Dataset:
    source = Path(data.source or data.dataset)
    masks = {pair.name: pair.files[1] for pair in pairs}
    return Dataset(source.stem, source, masks, pairs[0].encoding or MaskEncoding(), {})
