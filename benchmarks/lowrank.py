"""Benchmarks of the low-rank method against NumPy and scikit-image."""

from functools import partial

import numpy as np

from benchmarks.benchmark import Benchmark
from benchmarks.commands import set_up_predict

_BATCH_SIZE = 32


def build_rpca_benchmark(_config):
    """Benchmark `robust_pca` on a batch of matrices."""
    implementations = {"pdfnet-jax": _set_up_rpca, "NumPy SVD": _set_up_baseline_rpca}
    title = "RPCA, per matrix of 53 x 400"
    return Benchmark(title, implementations, tolerance=1e-3, item_count=_BATCH_SIZE)


def build_fusion_benchmark(_config):
    """Benchmark `fuse_automata` on a batch of map stacks.

    Only the means of the results are compared, because rounding can flip the vote of a pixel that
    is near a threshold.
    """
    implementations = {"pdfnet-jax": _set_up_fusion, "NumPy": _set_up_baseline_fusion}
    title = "Fusion, per stack of 4 maps of 240 x 240 px"
    return Benchmark(title, implementations, tolerance=2e-2, item_count=_BATCH_SIZE)


def build_pipeline_benchmark(config):
    """Benchmark the complete method on image files."""
    paths = sorted((config.data_directory / "test-images").iterdir())[:30]
    output_directory = config.scratch_directory / "lowrank"
    implementations = {
        "lowrank-classic": partial(set_up_predict, "lowrank-classic", paths, output_directory),
        "scikit-image and NumPy": partial(_set_up_baseline_pipeline, paths, output_directory),
        "lowrank, with its FCN": partial(set_up_predict, "lowrank", paths, output_directory),
    }
    title = "Low-rank saliency, per image, file to file"
    return Benchmark(title, implementations, item_count=len(paths))


def _generate_matrices():
    rng = np.random.default_rng(0)
    left = rng.standard_normal((_BATCH_SIZE, 53, 5))
    low_rank = left @ rng.standard_normal((_BATCH_SIZE, 5, 400))
    return low_rank + (rng.random(low_rank.shape) < 0.05) * rng.uniform(-10, 10, low_rank.shape)


def _set_up_rpca():
    import jax

    from pdfnet_jax.lowrank import robust_pca

    decompose_batch, matrices = jax.jit(jax.vmap(robust_pca)), _generate_matrices()
    return lambda: np.asarray(decompose_batch(matrices).sparse)


def _set_up_baseline_rpca():
    from benchmarks.lowrank_baseline import compute_sparse_part

    matrices = _generate_matrices()
    return lambda: np.stack([compute_sparse_part(matrix, 400**-0.5) for matrix in matrices])


def _generate_map_stacks():
    return np.random.default_rng(0).random((_BATCH_SIZE, 4, 240, 240), np.float32) ** 3


def _set_up_fusion():
    import jax

    from pdfnet_jax.lowrank import fuse_automata

    fuse_batch, stacks = jax.jit(jax.vmap(partial(fuse_automata, steps=8))), _generate_map_stacks()
    return lambda: np.asarray(fuse_batch(stacks)).mean(axis=(1, 2))


def _set_up_baseline_fusion():
    from benchmarks.lowrank_baseline import fuse_automata

    stacks = _generate_map_stacks()
    return lambda: [fuse_automata(stack, np.ones(4, np.float32)).mean() for stack in stacks]


def _set_up_baseline_pipeline(paths, output_directory):
    from benchmarks.lowrank_baseline import predict_file

    def run_workload():
        for path in paths:
            predict_file(path, output_directory / f"{path.stem}.png")

    return run_workload
