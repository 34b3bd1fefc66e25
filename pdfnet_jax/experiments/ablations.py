"""Table 2 of the PDF-Net paper: the full model and four ablations, at one training budget."""

from dataclasses import replace

from pdfnet_jax.config import to_dict
from pdfnet_jax.errors import InputError
from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.run_config import Config

FULL_VARIANT = "full"
_SECOND_SEED_VARIANT = "full-second-seed"  # It measures the run-to-run variance.
PUBLISHED_METRICS = {
    FULL_VARIANT: {"dataset_f": 0.8860, "mae": 0.0149, "s_measure": 0.9112},
    _SECOND_SEED_VARIANT: {},
    "no-dense-connections": {"dataset_f": 0.7980, "mae": 0.0381, "s_measure": 0.8367},
    "one-dense-unit": {"dataset_f": 0.8197, "mae": 0.0352, "s_measure": 0.8378},
    "no-cross-path": {"dataset_f": 0.8466, "mae": 0.0244, "s_measure": 0.8704},
    "no-down-up": {"dataset_f": 0.8519, "mae": 0.0242, "s_measure": 0.8724},
}
VARIANT_NAMES = list(PUBLISHED_METRICS)


def build_variant_config(config: Config, variant_name: str) -> Config:
    """Apply to `config` the model keys in which the preset `variant_name` differs from `paper`."""
    if variant_name not in VARIANT_NAMES:
        raise InputError(
            f"invalid `variants`: expected one of {', '.join(VARIANT_NAMES)}, got {variant_name}"
        )
    if variant_name == FULL_VARIANT:
        return config
    if variant_name == _SECOND_SEED_VARIANT:
        return replace(config, train=replace(config.train, seed=config.train.seed + 1))
    full, ablated = (to_dict(load_config(preset).model) for preset in ("paper", variant_name))
    overrides = {key: value for key, value in ablated.items() if value != full[key]}
    return replace(config, model=replace(config.model, **overrides))
