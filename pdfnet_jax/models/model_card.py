"""A Markdown model card for the Hugging Face Hub, generated from a model file's metadata."""

import json

from pdfnet_jax.models.model_file import ModelFile
from pdfnet_jax.models.weights import HUB_FILENAME

_FRONT_MATTER = """\
---
library_name: pdfnet-jax
pipeline_tag: image-segmentation
tags: [salient-object-detection, remote-sensing, jax]
---
"""


def render_model_card(model_file: ModelFile) -> str:
    """Return the README.md of a repository that holds `model_file` as model.safetensors."""
    provenance = model_file.provenance
    data, config = provenance.get("data", {}), model_file.config.get("network", model_file.config)
    s_measure = provenance.get("validation_s_measure")
    facts = {
        "Method": model_file.method,
        "Architecture": config.get("architecture"),
        "Backbone": config.get("backbone"),
        "Input size": config.get("size"),
        "Training pairs": data.get("training_pairs"),
        "Validation pairs": data.get("validation_pairs"),
        "Training step": provenance.get("step"),
        "Validation S-measure": None if s_measure is None else f"{s_measure:.4f}",
    }
    rows = "".join(f"| {name} | {value} |\n" for name, value in facts.items() if value is not None)
    metadata = {
        "config": model_file.config,
        "input_scaling": model_file.input_scaling,
        "base": model_file.base,
        "provenance": provenance,
    }
    return f"""{_FRONT_MATTER}
# Salient object detection model

Upload this card with the model file, named `{HUB_FILENAME}`, to a repository OWNER/NAME. Then run:

```sh
pdfnet predict IMAGES --out maps --model hf://OWNER/NAME
```

A model with a custom backbone, head or architecture also needs `--import MODULE`, for the module
that registers it. The file itself contains no code.

| | |
|---|---|
{rows}
The validation score selected the checkpoint, so it is not a test score.

## Metadata

```json
{json.dumps(metadata, indent=2)}
```
"""
