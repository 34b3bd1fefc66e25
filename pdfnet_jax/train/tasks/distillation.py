"""Knowledge distillation from a teacher's features and its pseudo-labels of synthetic images.

On the training images, the teacher's predictions would only repeat the masks. Its features, or
"hints" (Romero et al., ICLR 2015), also distinguish water, roofs and fields. Hints and
pseudo-labels are computed once and augmented with each sample, so a step never runs the teacher.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from tqdm import tqdm

from pdfnet_jax import ops
from pdfnet_jax.data.augment import AugmentedSample
from pdfnet_jax.data.batches import Example, dequantize_logits, quantize_logits
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import resize_image, to_uint8
from pdfnet_jax.inference.predictor import logits_to_saliency
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.backbones.pretrained import FROM_HUB, WeightsError
from pdfnet_jax.models.layers import FeatureMap
from pdfnet_jax.models.model_file import read_model_file
from pdfnet_jax.models.network import Network, Params
from pdfnet_jax.models.serialization import deserialize_network
from pdfnet_jax.models.weights import resolve_model_path
from pdfnet_jax.train.forward import SampleKeys
from pdfnet_jax.train.losses import LossTerms
from pdfnet_jax.train.run_config import Config, resolve_training_precision
from pdfnet_jax.train.tasks.base import TrainingTask

_HINT_STRIDE = 16
_HINT_CHANNELS = 64


class DistillationTask(TrainingTask):
    """Supervised training with an additional loss on the features of `train.teacher`."""

    def create_auxiliary_params(self) -> Params:
        """Create the linear projections from the student's features to the hints."""
        network, size = self.network, self.config.model.size
        params = jax.eval_shape(network.init, jax.random.key(0))
        _, pyramid = jax.eval_shape(
            network.compute_logits_and_features, params, jnp.zeros((1, size, size, 3))
        )
        return {
            _get_readout_name(level): np.zeros((features.shape[-1], _HINT_CHANNELS), np.float32)
            for level, features in enumerate(_select_coarse_levels(pyramid, size))
        }

    def prepare_examples(self, examples: list[Example], params: Params) -> list[Example]:
        """Return `examples` and `train.made_up_images` synthetic ones, all with hints."""
        config = self.config.train
        teacher, teacher_params = load_teacher(self.config)
        if not teacher.config.has_backbone:
            raise InputError(
                f"invalid train.teacher: expected a model with a backbone, got {config.teacher}"
            )
        precision = resolve_training_precision(config, jax.default_backend())
        with jax.default_matmul_precision(precision):
            return add_teacher_targets(
                examples,
                teacher,
                teacher_params,
                synthetic_count=config.made_up_images,
                seed=config.seed,
            )

    def compute_loss(
        self, params: Params, samples: AugmentedSample, keys: SampleKeys
    ) -> tuple[LossTerms, Params]:
        """Return the mask loss and the hint loss, and the updated batch statistics."""
        assert samples.hints is not None
        output = self.run_forward(params, samples, keys)
        hint_loss = _compute_hint_loss(
            params, output.features, samples.hints, self.config.model.size
        )
        terms = self.compute_output_loss(output, samples)
        terms["teacher_hints"] = self.config.train.teacher_weight * hint_loss
        return terms, output.statistics


def load_teacher(config: Config) -> tuple[Network, Params]:
    """Load the network and the parameters of `train.teacher`.

    If the teacher has the student's pretrained backbone, `train.teacher_backbone_weights` defaults
    to `train.backbone_weights`.
    """
    path = resolve_model_path(config.train.teacher)
    model, student_weights = read_model_file(path), BACKBONES[config.model.backbone].pretrained
    has_same_backbone = student_weights and any(
        base.get("repository") == student_weights.repository for base in model.base.values()
    )
    default_weights = FROM_HUB
    if has_same_backbone and config.train.backbone_weights != "random":
        default_weights = config.train.backbone_weights
    backbone_weights = config.train.teacher_backbone_weights or default_weights
    try:
        return deserialize_network(model, str(path), backbone_weights)
    except WeightsError as error:
        raise InputError(f"{error.args[0]} train.teacher_backbone_weights") from error


def add_teacher_targets(
    examples: list[Example], teacher: Network, params: Params, *, synthetic_count: int, seed: int
) -> list[Example]:
    """Add pseudo-labeled synthetic examples, and attach the teacher's hints to all examples.

    Args:
        examples: The real examples. They are repeated to make up about half of the result.
        teacher: The teacher network.
        params: The teacher's parameters.
        synthetic_count: Number of synthetic examples.
        seed: The random seed of the synthetic images.
    """
    size, params, real_count = teacher.config.size, jax.device_put(params), len(examples)

    @jax.jit
    def run_teacher(params: Params, image: UInt8[Array, "s s 3"]) -> tuple[Array, Array]:
        logits, pyramid = teacher.compute_logits_and_features(params, image[None])
        return logits[0], _select_coarse_levels(pyramid, size)[0][0]

    rng = np.random.default_rng(seed)
    results = examples + [_synthesize_example(examples, rng) for _ in range(synthetic_count)]
    feature_maps = []
    for index, example in enumerate(tqdm(results, desc="Teacher", disable=None, leave=False)):
        image = resize_image(example.image, (size, size))
        logits, features = jax.device_get(run_teacher(params, image))
        feature_maps.append(features)
        if index >= real_count:
            pseudo_label = to_uint8(logits_to_saliency(logits, example.mask.shape))
            results[index] = replace(example, mask=pseudo_label)
    hints = compute_pca_hints(np.stack(feature_maps))
    results = [replace(example, hints=hint) for example, hint in zip(results, hints, strict=True)]
    return results + results[:real_count] * (round(synthetic_count / real_count) - 1)


def compute_pca_hints(features: Float[np.ndarray, "n g g c"]) -> UInt8[np.ndarray, "n g g k"]:
    """Project features onto their principal components, scale to mean variance 1, and quantize."""
    # The per-position mean is the teacher's positional encoding, which augmentation would displace.
    centered = (features - features.mean(axis=0)).reshape(-1, features.shape[-1])
    axes = np.linalg.eigh(centered.T @ centered).eigenvectors[:, ::-1][:, :_HINT_CHANNELS]
    components = centered @ np.pad(axes, ((0, 0), (0, _HINT_CHANNELS - axes.shape[1])))
    hints = quantize_logits(components / (components.std() or 1))
    return hints.reshape(*features.shape[:-1], _HINT_CHANNELS)


def _synthesize_example(examples: Sequence[Example], rng: np.random.Generator) -> Example:
    """Crop a random example, and with probability 0.5 paste another's objects onto the crop.

    The result still has the uncropped mask, which the caller replaces.
    """
    background, foreground = (examples[i] for i in rng.integers(len(examples), size=2).tolist())
    size = len(background.image)
    height, width = (size * rng.uniform(0.4, 0.8) * rng.uniform(0.8, 1.25, 2)).astype(int)
    top, left = rng.integers([size - height + 1, size - width + 1])
    image = resize_image(background.image[top : top + height, left : left + width], (size, size))
    if rng.random() < 0.5:
        alpha = foreground.mask[..., None] / np.float32(255)
        image = np.rint(alpha * foreground.image + (1 - alpha) * image).astype(np.uint8)
    valid = None if background.valid is None else np.full_like(background.valid, 255)
    return replace(background, image=image, valid=valid)


def _compute_hint_loss(
    params: Params, pyramid: Sequence[FeatureMap], hints: Float[Array, "b g g k"], input_size: int
) -> Float[Array, " b"]:
    """Return the mean squared error of the readout. It is about 1 for a zero prediction."""
    predictions = [
        ops.resize(
            ops.matmul(jax.nn.standardize(features), jnp.asarray(params[_get_readout_name(level)])),
            hints.shape[1:3],
        )
        for level, features in enumerate(_select_coarse_levels(pyramid, input_size))
    ]
    return jnp.square(sum(predictions) - dequantize_logits(hints)).mean(axis=(1, 2, 3))


def _get_readout_name(level: int) -> str:
    return f"readout/{level}/kernel"  # Stored in checkpoints.


def _select_coarse_levels(pyramid: Sequence, input_size: int) -> list:
    return [features for features in pyramid if features.shape[1] <= input_size // _HINT_STRIDE]
