"""The registry of whole architectures, which `model.architecture` selects by name."""

from flax import linen as nn

from pdfnet_jax.models.registry import Registry

ARCHITECTURES = Registry[nn.Module | None]("model", {"pdfnet": None, "fcn": None})
"""The custom modules by name. `Network` builds the built-in architectures from their config."""


def register_model(name: str, module: nn.Module) -> None:
    """Register a whole architecture, so that configs and model files can select it by name.

    A model file stores only the name, so register the module again before loading the file.

    Args:
        name: The value of `model.architecture` that selects it.
        module: A Flax module that maps normalized images of shape (batch, height, width, 3) to
            logits of shape (batch, height, width). It may instead return a dict with those under
            "logits", and an `AuxiliaryOutput` under each other name. If its `backbone` attribute
            is None, it receives the encoder that `model.backbone` names, with its pretrained
            weights.

    Raises:
        TypeError: If `module` is not an instance of a Flax module.
        ValueError: If `name` is that of a built-in architecture.

    Examples:
        >>> pdfnet_jax.register_model("unet", UNet())
        >>> detector = pdfnet_jax.fit({"model.architecture": "unet", "train.epochs": 50}, pairs)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"invalid `module`: expected a Flax module instance, such as UNet(), got {module!r}"
        )
    ARCHITECTURES.register(name, module)
