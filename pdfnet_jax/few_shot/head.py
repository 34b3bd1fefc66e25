"""The dense head: an ensemble of MLPs from a token's 3 x 3 neighborhood to scores and boxes.

A token has 2 x 2 cells, each with its own score and box, so that adjacent objects stay separate.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Float32, Int

from pdfnet_jax.few_shot.boxes import BOX_SIZE, Boxes, compute_axes
from pdfnet_jax.few_shot.tiles import OBJECT_SIZE
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE

CELLS_PER_TOKEN = 4
CELL_SIZE = PATCH_SIZE / 2
NEIGHBOR_COUNT = 9
OUTPUT_WIDTH = CELLS_PER_TOKEN * (1 + BOX_SIZE)

_BOX_UNITS = np.array([[PATCH_SIZE, PATCH_SIZE, 0.5, 0.5, 1, 1]])
_CHUNK_SIZE = 1024
_HIDDEN_WIDTH = 96
_STEPS_PER_ROUND = 100
_POSITIVES_PER_BATCH, _NEGATIVES_PER_BATCH = 64, 128
_LEARNING_RATE, _WEIGHT_DECAY, _NOISE_DEVIATION = 2e-3, 0.05, 0.5
_MIN_POSITIVE_SCORE = 0.1
_EASY_NEGATIVE_WEIGHT = 0.4
# On new instances, the predicted log size regresses to its mean, so its deviation is enlarged.
_SIZE_GAIN, _MEAN_SIZE = 0.3, 32


class Head(NamedTuple):
    """The parameters of the MLPs, stacked along a first axis."""

    hidden_kernel: Float[Array | np.ndarray, "*members inputs hidden"]
    hidden_bias: Float[Array | np.ndarray, "*members 1 hidden"]
    output_kernel: Float[Array | np.ndarray, "*members hidden outputs"]
    output_bias: Float[Array | np.ndarray, "*members 1 outputs"]


class Targets(NamedTuple):
    """What each cell of each token should predict, and the weights of both losses."""

    scores: Float32[np.ndarray, "tokens cells"]
    score_weights: Float32[np.ndarray, "tokens cells"]
    offsets: Float32[np.ndarray, "tokens cells 6"]
    offset_weights: Float32[np.ndarray, "tokens cells"]


def compute_neighbor_indices(shape: tuple[int, ...]) -> Int[np.ndarray, "tokens 9"]:
    """Return the flat indices of each token's neighborhood, replicated at the grid's border."""
    indices = np.pad(np.arange(shape[0] * shape[1]).reshape(shape[:2]), 1, "edge")
    return np.lib.stride_tricks.sliding_window_view(indices, (3, 3)).reshape(-1, NEIGHBOR_COUNT)


def compute_cell_centers(shape: tuple[int, ...]) -> Float[np.ndarray, "cells 2"]:
    """Return the (x, y) of the cells of a token grid, token by token, in the encoder's pixels."""
    rows, columns, cell_rows, cell_columns = np.indices((*shape[:2], 2, 2)).reshape(4, -1)
    return (np.column_stack([2 * columns + cell_columns, 2 * rows + cell_rows]) + 0.5) * CELL_SIZE


def encode_boxes(boxes: Boxes, centers: Float[np.ndarray, "n 2"]) -> Boxes:
    """Return the regression targets of `boxes` for the cells at `centers`."""
    return (boxes - _build_anchors(centers)) / _BOX_UNITS


def decode_boxes(offsets: Boxes, centers: Float[np.ndarray, "n 2"]) -> Boxes:
    """Invert `encode_boxes`."""
    return offsets.clip(-6, 6) * _BOX_UNITS + _build_anchors(centers)


def apply_head(
    head: Head, tokens: Float32[np.ndarray, "n c"], neighbors: Int[np.ndarray, "m 9"]
) -> Float32[np.ndarray, "members m cells 7"]:
    """Return each member's logit and box offsets for the tokens whose `neighbors` are given."""
    outputs = []
    for start in range(0, len(neighbors), _CHUNK_SIZE):
        indices = np.resize(neighbors[start : start + _CHUNK_SIZE], (_CHUNK_SIZE, NEIGHBOR_COUNT))
        outputs.append(_apply_members(head, tokens[indices]))  # One shape compiles once.
    return np.concatenate(outputs, axis=1)[:, : len(neighbors)]


def find_peaks(
    outputs: Float32[np.ndarray, "tokens cells 7"], shape: tuple[int, ...], min_score: float
) -> tuple[Boxes, Float[np.ndarray, " n"]]:
    """Return one box and score for each group of adjacent cells that predict the same center.

    Args:
        outputs: One member's outputs, or their mean.
        shape: The rows and columns of the token grid.
        min_score: Cells with a lower score are ignored.
    """
    scores = np.exp(-np.logaddexp(0, -outputs[..., 0].ravel()))
    is_candidate = scores > min_score
    centers, scores = compute_cell_centers(shape)[is_candidate], scores[is_candidate]
    boxes = decode_boxes(outputs[..., 1:].reshape(-1, BOX_SIZE)[is_candidate], centers)
    boxes[:, 2:4] += _SIZE_GAIN * (boxes[:, 2:4].mean(axis=1, keepdims=True) - np.log(_MEAN_SIZE))
    length, breadth, angle = compute_axes(boxes)
    columns, rows = (centers // CELL_SIZE).astype(int).T + 1
    index_grid = np.full((2 * shape[0] + 2, 2 * shape[1] + 2), -1)
    index_grid[rows, columns] = np.arange(len(scores))
    is_peak, box_sums, weight_sums = np.ones(len(scores), bool), 0 * boxes, 0 * scores
    for row_step, column_step in itertools.product((-1, 0, 1), repeat=2):
        others = index_grid[rows + row_step, columns + column_step]
        offsets = (boxes[others, :2] - boxes[:, :2]) @ [1, 1j] * np.exp(-1j * angle)
        is_same = (others >= 0) & (np.hypot(offsets.real / length, offsets.imag / breadth) < 0.5)
        is_peak &= ~is_same | (scores[others] <= scores)
        weights = is_same * scores[others] ** 2
        box_sums, weight_sums = box_sums + weights[:, None] * boxes[others], weight_sums + weights
    return (box_sums / weight_sums[:, None])[is_peak], scores[is_peak]


def train_member(
    tokens: Float32[np.ndarray, "n c"],
    neighbors: Int[np.ndarray, "n 9"],
    targets: Targets,
    step_count: int,
    seed: int,
) -> Head:
    """Train one MLP with AdamW. Each round samples the negatives that it then scores highest."""
    rng = np.random.default_rng(seed)
    input_width = NEIGHBOR_COUNT * tokens.shape[1]
    member = Head(
        rng.normal(0, 0.5 / input_width**0.5, (input_width, _HIDDEN_WIDTH)).astype(np.float32),
        np.zeros((1, _HIDDEN_WIDTH), np.float32),
        rng.normal(0, 0.01, (_HIDDEN_WIDTH, OUTPUT_WIDTH)).astype(np.float32),
        np.tile(np.float32([[-3] + [0] * BOX_SIZE]), CELLS_PER_TOKEN),
    )
    is_positive = (targets.scores * targets.score_weights).max(axis=1) > _MIN_POSITIVE_SCORE
    token_weights, hardness = targets.score_weights.mean(axis=1), np.zeros(len(tokens))
    state = _build_optimizer(step_count).init(member)

    def sample_indices(weights: np.ndarray, count: int) -> np.ndarray:
        weights = weights.astype(float) + 1e-12
        return rng.choice(len(weights), (_STEPS_PER_ROUND, count), p=weights / weights.sum())

    for round_index in range(-(-step_count // _STEPS_PER_ROUND)):
        if round_index % 2:
            logits = apply_head(jax.tree.map(lambda x: x[None], member), tokens, neighbors)[
                0, ..., 0
            ]
            hardness = (np.asarray(jax.nn.sigmoid(logits)) * (targets.score_weights > 0)).max(
                axis=1
            )
        negative_weights = token_weights * ~is_positive * (hardness + _EASY_NEGATIVE_WEIGHT)
        positives = sample_indices(token_weights * is_positive, _POSITIVES_PER_BATCH)
        indices = np.hstack([positives, sample_indices(negative_weights, _NEGATIVES_PER_BATCH)])
        noise = rng.standard_normal((*indices.shape, 1, tokens.shape[1]), np.float32)
        padded = np.resize(tokens, (1 << (len(tokens) - 1).bit_length(), tokens.shape[1]))
        batches = neighbors[indices], noise, tuple(values[indices] for values in targets)
        member, state = _run_steps(member, state, padded, batches, step_count)
    return jax.tree.map(np.asarray, member)


def _build_anchors(centers: Float[np.ndarray, "n 2"]) -> Boxes:
    sizes = np.full_like(centers, np.log(OBJECT_SIZE))
    return np.hstack([centers, sizes, np.zeros_like(centers)])


def _apply_member(member: Head, neighborhoods: Float[Array, "n 9 c"]) -> Float[Array, "n cells 7"]:
    inputs = neighborhoods.reshape(len(neighborhoods), -1)
    hidden = jax.nn.gelu(inputs @ member.hidden_kernel + member.hidden_bias)
    outputs = hidden @ member.output_kernel + member.output_bias
    return outputs.reshape(len(inputs), CELLS_PER_TOKEN, -1)


_apply_members = jax.jit(jax.vmap(_apply_member, in_axes=(0, None)))


def _build_optimizer(step_count: int) -> optax.GradientTransformation:
    def get_learning_rate(step: Array) -> Array:
        return _LEARNING_RATE * jnp.clip(jnp.minimum((step + 1) / 10, 1 - step / step_count), 0)

    return optax.adamw(get_learning_rate, weight_decay=_WEIGHT_DECAY)


def _compute_loss(member: Head, neighborhoods: Array, targets: tuple[Array, ...]) -> Array:
    scores, score_weights, offsets, offset_weights = targets
    outputs = _apply_member(member, neighborhoods)
    score_losses = optax.sigmoid_binary_cross_entropy(outputs[..., 0], scores)
    box_losses = optax.huber_loss(outputs[..., 1:], offsets, delta=0.1).mean(axis=-1) / 0.1
    score_loss = (score_losses * score_weights).sum() / (score_weights.sum() + 1e-6)
    box_loss = (box_losses * offset_weights).sum() / (offset_weights.sum() + 1e-6)
    return score_loss + box_loss


@functools.partial(jax.jit, static_argnums=4)
def _run_steps(
    member: Head, state: optax.OptState, tokens: Array, batches: tuple, step_count: int
) -> tuple[Head, optax.OptState]:
    def run_step(carry: tuple, batch: tuple) -> tuple[tuple, None]:
        (member, state), (neighbors, noise, targets) = carry, batch
        # The noise is shared by a neighborhood, as a change of the scene's appearance would be.
        inputs = tokens[neighbors] + _NOISE_DEVIATION * noise
        gradients = jax.grad(_compute_loss)(member, inputs, targets)
        updates, state = _build_optimizer(step_count).update(gradients, state, member)
        return (optax.apply_updates(member, updates), state), None

    return jax.lax.scan(run_step, (member, state), batches)[0]
