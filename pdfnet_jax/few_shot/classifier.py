"""The object class in an adapted model of version 0.1: sizes, and a classifier of proposals."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32
from scipy.special import expit

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.errors import InputError
from pdfnet_jax.few_shot.embedding import (
    EMBEDDING_SIZE,
    Embeddings,
    compute_embeddings,
    crop_object,
)
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.models.model_file import Tensors


@dataclass(frozen=True)
class KernelClassifier:
    """A logistic model on the kernel between an embedding and each of the `exemplars`."""

    center: Float32[np.ndarray, " width"]
    exemplars: Float32[np.ndarray, "exemplars width"]
    weights: Float32[np.ndarray, " exemplars"]
    bias: Float32[np.ndarray, " 1"]

    def __call__(self, embeddings: Embeddings) -> Float32[np.ndarray, " n"]:
        """Return each embedding's probability of belonging to the class."""
        normalized = (normalize_embeddings(x, self.center) for x in (embeddings, self.exemplars))
        return expit(compute_kernel(*normalized) @ self.weights + self.bias)


def normalize_embeddings(
    embeddings: Embeddings, center: Float32[np.ndarray, " width"]
) -> Embeddings:
    """Subtract `center`, and scale each row to unit length."""
    offsets = embeddings - center
    return offsets / np.linalg.norm(offsets, axis=1, keepdims=True).clip(1e-6)


def compute_kernel(first: Embeddings, second: Embeddings) -> Float32[np.ndarray, "n m"]:
    """Return the Gaussian kernel of unit vectors. Far from all exemplars, only the bias remains."""
    return np.exp(first @ second.T - 1)


@dataclass(frozen=True)
class ObjectClass:
    """A filter on the candidates of the object search.

    Attributes:
        sizes: The range of object lengths, in pixels of the training scenes.
        gsd: The ground sample distance of those scenes in meters, or 0 if it is unknown.
        classifier: Scores the embedding of a candidate.
    """

    sizes: SizeRange
    gsd: float
    classifier: KernelClassifier

    def get_size_range(self, scene: Scene) -> SizeRange:
        """Return the sizes in meters if both GSDs are known, so they suit another resolution."""
        if self.gsd and scene.earth_georeference:
            return self.sizes.to_meters(self.gsd)
        return self.sizes

    def rescore_detections(self, candidates: Detections, scene: Scene) -> Detections:
        """Return `candidates` with the class probability as their scores."""
        crops = (crop_object(polygon, scene) for polygon in candidates.polygons)
        scores = self.classifier(compute_embeddings(crops))
        return Detections(candidates.polygons, scores.astype(float))

    def to_tensors(self) -> Tensors:
        """Return the tensors that a model file stores."""
        return {
            "scale": np.array([self.sizes.min_length, self.sizes.max_length, self.gsd], np.float32),
            "centre": self.classifier.center,
            "exemplars": self.classifier.exemplars,
            "weights": self.classifier.weights,
            "bias": self.classifier.bias,
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors, origin: str) -> "ObjectClass":
        """Invert `to_tensors`. `origin` names the file in errors."""
        exemplar_count = np.size(tensors.get("weights", ()))
        shapes = {
            "centre": (EMBEDDING_SIZE,),
            "exemplars": (exemplar_count, EMBEDDING_SIZE),
            "weights": (exemplar_count,),
            "bias": (1,),
        }
        for name, shape in (shapes | {"scale": (3,)}).items():
            if np.shape(tensors.get(name, 0)) != shape or not np.isfinite(tensors[name]).all():
                raise InputError(
                    f"{origin}: invalid tensor kind/{name}: expected finite values of shape {shape}"
                )
        min_length, max_length, gsd = tensors["scale"].tolist()
        if not (0 < min_length <= max_length and gsd >= 0):
            raise InputError(
                f"{origin}: invalid tensor kind/scale: expected 0 < min_length <= max_length and "
                f"gsd >= 0, got {min_length:g}, {max_length:g} and {gsd:g}"
            )
        classifier = KernelClassifier(*(tensors[name].astype(np.float32) for name in shapes))
        return cls(SizeRange(min_length, max_length), gsd, classifier)
