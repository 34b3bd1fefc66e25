"""The container that carries detections through every step of the pipeline."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import shapely
from jaxtyping import Float

from pdfnet_jax.geo.georeference import Geometries


@dataclass(frozen=True, eq=False)
class Detections:
    """Polygons with confidence scores. Indexing by a mask or by indices selects rows.

    Attributes:
        polygons: Shapely polygons in a scene's pixel coordinates (column, row).
        scores: Each polygon's probability of being an object.
        class_names: Each polygon's class, if the model has named classes.
    """

    polygons: Geometries = field(default_factory=lambda: np.zeros(0, object))
    scores: Float[np.ndarray, " _count"] = field(default_factory=lambda: np.zeros(0))
    class_names: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.polygons)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        class_names = None if self.class_names is None else self.class_names[index]
        return Detections(self.polygons[index], self.scores[index], class_names)

    @classmethod
    def concatenate(cls, batches: Iterable["Detections"]) -> "Detections":
        """Return the rows of all `batches`, in order. All or none of them have class names."""
        batches = [cls(), *batches]
        class_names = [batch.class_names for batch in batches if batch.class_names is not None]
        return cls(
            np.concatenate([batch.polygons for batch in batches]),
            np.concatenate([batch.scores for batch in batches]),
            np.concatenate(class_names) if class_names else None,
        )

    def to_text(self) -> str:
        """Serialize losslessly, for a file's metadata: WKB and arrays in a base64-encoded NPZ."""
        wkb = shapely.to_wkb(shapely.geometrycollections(self.polygons)) if len(self) else b""
        arrays: dict = {"wkb": np.frombuffer(wkb, np.uint8), "scores": self.scores}
        if self.class_names is not None:
            arrays["classes"] = self.class_names.astype(str)
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        return base64.b64encode(buffer.getvalue()).decode()

    @classmethod
    def from_text(cls, text: str) -> "Detections":
        """Invert `to_text`."""
        with np.load(io.BytesIO(base64.b64decode(text))) as arrays:
            wkb, scores = arrays["wkb"].tobytes(), arrays["scores"]
            class_names = arrays["classes"].astype(object) if "classes" in arrays else None
        polygons = shapely.get_parts(shapely.from_wkb(wkb)) if wkb else np.zeros(0, object)
        return cls(polygons, scores, class_names)
