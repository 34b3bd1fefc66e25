"""The interface between the training loop and a task, and plain supervised training."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import jax.numpy as jnp
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.data.augment import AugmentedSample
from pdfnet_jax.data.batches import Example
from pdfnet_jax.errors import InputError
from pdfnet_jax.models.network import ForwardOutput, InputScaling, Network, Params
from pdfnet_jax.models.outputs import AuxiliaryOutput
from pdfnet_jax.train.forward import SampleKeys, run_training_forward
from pdfnet_jax.train.losses import (
    LOSSES,
    LossTerms,
    MapBatch,
    compute_edge_weights,
    edge_loss,
    iou_loss,
    structure_loss,
)
from pdfnet_jax.train.run_config import Config

_COARSE_OUTPUT_NAME = "before_refiner"


@dataclass(frozen=True)
class TrainingTask(ABC):
    """The examples, the loss and the trainable parameters of one training objective.

    Attributes:
        config: The run's config.
        input_scaling: The network's input normalization.
        scale: The entry of `train.scales` that a step uses.
    """

    config: Config
    input_scaling: InputScaling = InputScaling()
    scale: float = 1.0

    @property
    def network(self) -> Network:
        """The network to train."""
        return Network(self.config.model, self.input_scaling)

    @property
    def coarse_network(self) -> Network:
        """The network without its refiner."""
        return Network(replace(self.config.model, refiner_widths=()), self.input_scaling)

    @property
    def sample_size(self) -> int | None:
        """The size of the augmented samples, or None to keep that of the examples."""
        size = self.config.get_sample_size(self.scale)
        return None if size == self.config.source_size else size

    def create_auxiliary_params(self) -> Params:
        """Create the parameters that only the loss uses. They are not exported."""
        return {}

    def is_task_param(self, name: str) -> bool:
        """Return whether the task trains the parameter `name`, disregarding `train.frozen`."""
        is_refiner_unused = self.config.model.has_image_refiner and not self.config.train.crop_size
        return not (is_refiner_unused and name.startswith("refiner/"))

    def is_trainable(self, name: str) -> bool:
        """Return whether `name` is updated. The last matching `train.frozen` pattern applies."""
        patterns = self.config.train.frozen
        matches = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
        return self.is_task_param(name) and (not matches or matches[-1].startswith("!"))

    def select_optimized_params(self, trainable: Params) -> Params:
        """Return the parameters that the optimizer updates: all but the batch statistics."""
        statistics = self.network.get_layout().statistics
        return {name: param for name, param in trainable.items() if name not in statistics}

    @abstractmethod
    def prepare_examples(self, examples: list[Example], params: Params) -> list[Example]:
        """Return the examples to sample batches from. A resumed run must get the same list."""

    @abstractmethod
    def compute_loss(
        self, params: Params, samples: AugmentedSample, keys: SampleKeys
    ) -> tuple[LossTerms, Params]:
        """Return the per-sample loss terms and the updated batch statistics."""

    def run_forward(
        self, params: Params, samples: AugmentedSample, keys: SampleKeys
    ) -> ForwardOutput:
        """Run the network in training mode, with its refiner if they train jointly."""
        config = self.config.train
        statistics = set(filter(self.is_trainable, self.network.get_layout().statistics))
        if not (config.crop_size or config.coarse_weight):
            return run_training_forward(self.network, params, samples.pixels, keys, statistics)
        images = ops.resize(samples.pixels, (self.config.get_input_size(self.scale),) * 2)
        output = run_training_forward(self.coarse_network, params, images, keys, statistics)
        coarse_logits = _resize_to_target(output.logits, samples)
        return output._replace(
            logits=self.network.refine_logits(params, samples.pixels, coarse_logits),
            auxiliary_outputs=output.auxiliary_outputs
            | {_COARSE_OUTPUT_NAME: AuxiliaryOutput(coarse_logits, config.coarse_weight)},
        )

    def compute_output_loss(self, output: ForwardOutput, samples: AugmentedSample) -> LossTerms:
        """Return the mask loss, each auxiliary output's weighted loss, and the sown losses."""
        terms = self.compute_mask_loss(output.logits, samples)
        for name, auxiliary_output in output.auxiliary_outputs.items():
            if not (weight := self.config.train.auxiliary_weight * auxiliary_output.weight):
                continue
            logits = _resize_to_target(auxiliary_output.logits, samples)
            if auxiliary_output.target == "edges":
                loss = edge_loss(logits, samples.target, _get_pixel_weights(samples))
            else:
                loss = sum(self.compute_mask_loss(logits, samples).values(), jnp.zeros(()))
            terms[f"outputs/{name}"] = weight * loss
        return terms | output.losses

    def compute_mask_loss(self, logits: MapBatch, samples: AugmentedSample) -> LossTerms:
        """Return the terms of `train.loss`, and the soft IoU loss times `train.iou_weight`."""
        config = self.config.train
        logits, weights = logits.astype(jnp.float32), _get_pixel_weights(samples)
        if config.loss == "structure":  # It has its own edge weights and IoU term.
            return structure_loss(
                logits, samples.target, weights, kernel_size=config.structure_window
            )
        if config.edge_weight:
            weights *= compute_edge_weights(samples.target, strength=config.edge_weight)
        loss = LOSSES[config.loss](logits, samples.target, weights)
        terms = dict(loss) if isinstance(loss, Mapping) else {config.loss: loss}
        for name, term in terms.items():
            if jnp.shape(term) != (len(logits),):
                raise InputError(
                    f"invalid train.loss: expected one value per image from {name}, "
                    f"of shape (batch,), got shape {jnp.shape(term)}"
                )
        if config.iou_weight:
            iou_term = config.iou_weight * iou_loss(logits, samples.target, weights)
            terms["iou"] = terms["iou"] + iou_term if "iou" in terms else iou_term
        return terms


class SupervisedTask(TrainingTask):
    """Training on whole images and their ground-truth masks."""

    def prepare_examples(self, examples: list[Example], params: Params) -> list[Example]:
        """Return `examples` unchanged."""
        return examples

    def compute_loss(
        self, params: Params, samples: AugmentedSample, keys: SampleKeys
    ) -> tuple[LossTerms, Params]:
        """Return the losses of the network's outputs, and the updated batch statistics."""
        output = self.run_forward(params, samples, keys)
        return self.compute_output_loss(output, samples), output.statistics


def _get_pixel_weights(samples: AugmentedSample) -> MapBatch:
    return jnp.ones_like(samples.target) if samples.weights is None else samples.weights


def _resize_to_target(logits: Float[Array, "b _h _w"], samples: AugmentedSample) -> MapBatch:
    return ops.resize(logits[..., None].astype(jnp.float32), samples.target.shape[1:])[..., 0]
