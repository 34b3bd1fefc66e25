"""The comparison of saliency methods from which every table, figure and report is built."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pdfnet_jax.evaluation.datasets import Dataset
from pdfnet_jax.metrics.bootstrap import RESAMPLE_COUNT


class RowLabel(NamedTuple):
    """A method's name, and whether its row has published values instead of measured ones."""

    method: str
    is_published: bool = False

    def __str__(self) -> str:
        return f"{self.method} (quoted)" if self.is_published else self.method


class Cell(NamedTuple):
    """A metric's value, and its standard deviation over seeds if there are several."""

    value: float
    deviation: float | None = None


class Column(NamedTuple):
    """A column of the main table. `dataset` is None for a model complexity metric."""

    dataset: Dataset | None
    metric_name: str
    cells: dict[RowLabel, Cell]


@dataclass(frozen=True)
class Comparison:
    """The results of several methods on one or more data sets.

    Attributes:
        datasets: The scored data sets.
        methods: The method names, in row order.
        metric_names: The columns of each data set in the main table.
        complexity: The model complexity by metric name, then by method.
        stretch: Whether each map was min-max normalized.
    """

    datasets: Sequence[Dataset]
    methods: Sequence[str]
    metric_names: Sequence[str]
    complexity: Mapping[str, Mapping[str, float]]
    stretch: bool = True

    @property
    def protocol(self) -> str:
        """A description of the evaluation protocol."""
        normalization = "each stretched to [0, 1]" if self.stretch else "not stretched"
        has_seeds = any(r.seed_deviation for d in self.datasets for r in d.results.values())
        seed_note = " They include the variance between seeds, by Welch's t." if has_seeds else ""
        return (
            f"Maps are resized to their masks and {normalization}. The F-measure has beta^2 = 0.3 "
            "and is 0 on an empty mask; the nonempty metrics exclude those masks. The 95% "
            f"confidence intervals are from {RESAMPLE_COUNT} bootstrap resamples of the images, "
            f"paired for differences.{seed_note}"
        ) + (" A multiply-add counts as two FLOPs." if "flops" in self.complexity else "")

    @property
    def row_labels(self) -> list[RowLabel]:
        """The rows of the main table: measured methods, then published ones."""
        published = dict.fromkeys(
            method for dataset in self.datasets for method in dataset.published_metrics
        )
        return [
            *map(RowLabel, self.methods),
            *(RowLabel(method, is_published=True) for method in published),
        ]

    def get_prefix(self, dataset: Dataset) -> str:
        """Return the prefix of a data set's column and image names, or "" if it is the only one."""
        return f"{dataset.name} " if len(self.datasets) > 1 else ""

    def select_subsets(self, dataset: Dataset, metric_names: Sequence[str]) -> "Comparison":
        """Return the comparison in which each attribute of `dataset` is a data set."""
        return replace(
            self,
            datasets=dataset.subsets,
            methods=list(dataset.results),
            metric_names=metric_names,
            complexity={},
        )

    def get_complexity(self, method: str) -> dict[str, float]:
        """Return one method's model complexity by metric name."""
        return {key: values[method] for key, values in self.complexity.items() if method in values}

    def iterate_columns(self) -> Iterator[Column]:
        """Yield the columns of the main table: model complexity, then each data set's metrics."""
        for key, values in self.complexity.items():
            yield Column(None, key, {RowLabel(name): Cell(value) for name, value in values.items()})
        for dataset in self.datasets:
            for key in self.metric_names:
                measured = {
                    RowLabel(name): Cell(
                        result.estimate.values[key], result.seed_deviation.get(key)
                    )
                    for name, result in dataset.results.items()
                }
                published = {
                    RowLabel(name, is_published=True): Cell(values[key])
                    for name, values in dataset.published_metrics.items()
                    if key in values
                }
                yield Column(dataset, key, measured | published)
