"""The registry of custom augmentation functions, which `augment.function` selects by name."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pdfnet_jax.data.augment import AugmentedSample
from pdfnet_jax.errors import InputError
from pdfnet_jax.models.registry import Registry

AugmentationFunction = Callable[[Array, Array, Array], tuple[Array, Array]]

AUGMENTATIONS = Registry[AugmentationFunction]("augmentation", {})


def register_augmentation(name: str, function: AugmentationFunction) -> None:
    """Register a custom augmentation, which runs inside the training step, after the built-in ones.

    Args:
        name: The value for `augment.function`.
        function: A pure JAX function of a PRNG key, an image and its labels, which returns a new
            image and new labels of the same shapes. The image has shape (size, size, 3), with
            floats in [0, 255]. The labels have shape (size, size, channels): channel 0 is the mask,
            in [0, 1], and any others are per-pixel data, such as the valid mask. Apply a geometric
            transform to all channels.

    Examples:
        >>> def adjust_gamma(key, image, labels):
        ...     gamma = jax.random.uniform(key, minval=0.7, maxval=1.4)
        ...     return 255 * (image.clip(0) / 255) ** gamma, labels
        >>> pdfnet_jax.register_augmentation("gamma", adjust_gamma)
    """
    AUGMENTATIONS.register(name, function)


def apply_custom_augmentation(
    name: str, key: PRNGKeyArray, sample: AugmentedSample
) -> AugmentedSample:
    """Apply the registered function `name` to `sample`, which has no batch axis."""
    fields = [
        field
        for field in ("target", "weights", "coarse_logits")
        if getattr(sample, field) is not None
    ]
    inputs = sample.pixels, jnp.dstack([getattr(sample, field) for field in fields])
    outputs = AUGMENTATIONS[name](key, *inputs)
    expected = [array.shape for array in inputs]
    actual = [x.shape for x in outputs] if isinstance(outputs, tuple | list) else "one array"
    if actual != expected:
        raise InputError(
            f"invalid augment.function: expected an image and labels of shapes {expected} from "
            f"{name}, got {actual}"
        )
    pixels, labels = (array.astype(jnp.float32) for array in outputs)
    return sample._replace(
        pixels=pixels, **dict(zip(fields, jnp.unstack(labels, axis=-1), strict=True))
    )
