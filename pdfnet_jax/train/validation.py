"""Metrics on examples, equal to those of `pdfnet predict` followed by `pdfnet evaluate`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.data.batches import Example
from pdfnet_jax.geo.arrays import Gray, Mask, to_uint8
from pdfnet_jax.inference.predictor import Predictor
from pdfnet_jax.metrics.aggregation import score_map, summarize_scores
from pdfnet_jax.metrics.histogram import compute_joint_histogram
from pdfnet_jax.metrics.saliency import mean_absolute_error, s_measure
from pdfnet_jax.train.distributed import map_across_hosts

_MAX_BATCH_SIZE = 32


def compute_validation_metrics(predictor: Predictor, examples: list[Example]) -> dict[str, float]:
    """Compute the mean S-measure and MAE, with `examples` sharded over all processes."""

    def score_shard(shard: Sequence[Example]) -> list[tuple[float, float]]:
        histograms = itertools.starmap(compute_joint_histogram, _predict_examples(predictor, shard))
        return [(s_measure(histogram), mean_absolute_error(histogram)) for histogram in histograms]

    scores = map_across_hosts(score_shard, examples, column_count=2)
    mean_s_measure, mean_mae = scores.mean(axis=0, dtype=float).tolist()
    return {"validation_s_measure": mean_s_measure, "validation_mae": mean_mae}


def score_examples(predictor: Predictor, examples: Iterable[Example]) -> dict[str, float]:
    """Compute all metrics of `pdfnet evaluate`, in this process alone."""
    progress_bar = tqdm(examples, unit="image", disable=None, leave=False)
    return summarize_scores(
        [score_map(*maps) for maps in _predict_examples(predictor, progress_bar)]
    )


def _predict_examples(
    predictor: Predictor, examples: Iterable[Example]
) -> Iterator[tuple[Gray, Mask, Mask]]:
    """Yield each saliency map, ground truth and valid mask, at the original resolution.

    On accelerators, the network runs in batches, while other threads resize earlier results.
    """

    def predict_batch(batch: tuple[Example, ...]) -> list[tuple[Gray, Mask, Mask]]:
        saliency_maps = predictor.predict_resized(
            np.stack([example.image for example in batch]),
            [example.full_resolution_image for example in batch],
            [example.ground_truth.shape for example in batch],
        )
        return [
            (to_uint8(saliency), *example.unpack_ground_truth())
            for saliency, example in zip(saliency_maps, batch, strict=True)
        ]

    batch_size = min(predictor.capacity, _MAX_BATCH_SIZE) or 1  # A CPU gains nothing from batches.
    batches = itertools.batched(examples, batch_size, strict=False)
    for results in map_in_threads(predict_batch, batches, warm_up=True):
        yield from results
