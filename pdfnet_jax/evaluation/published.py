"""Published results on the official test sets, and the check that masks are one of those sets."""

from collections.abc import Mapping

from pdfnet_jax.data.official import (
    SPLIT_SIZES,
    compute_digest,
    has_official_test_ids,
    parse_image_id,
)
from pdfnet_jax.evaluation.directories import ImageFiles
from pdfnet_jax.io.images import read_image_shape

PublishedMetrics = Mapping[str, Mapping[str, float]]
"""The metrics by method, and then by name."""

# The last three are those of the PDF-Net paper's Table 1, which has the rows RBD to PDF-Net.
_METRIC_NAMES = ("s_measure", "mae", "max_f", "precision", "recall", "dataset_f")
_ROWS: dict[str, dict[str, tuple[float | None, ...]]] = {
    "orssd": {
        "SMD": (0.7640, 0.0715, 0.6692),
        "RBD": (0.7662, 0.0626, None, 0.7080, 0.6268, 0.6874),
        "RCRR": (0.6849, 0.1277, None, 0.5782, 0.6552, 0.5944),
        "DSG": (0.7195, 0.1041, None, 0.6843, 0.6007, 0.6630),
        "MILPS": (0.7361, 0.0913, None, 0.6954, 0.6549, 0.6856),
        "SSD": (0.5838, 0.1126, None, 0.5188, 0.4066, 0.4878),
        "SPS": (0.5758, 0.1232, None, 0.4539, 0.4154, 0.4444),
        "ASD": (0.5477, 0.2119, None, 0.5582, 0.4049, 0.5133),
        "R3Net": (0.8141, 0.0399, None, 0.8386, 0.6932, 0.7998),
        "DSS": (0.8262, 0.0363, None, 0.8125, 0.7014, 0.7838),
        "RADF": (0.8259, 0.0382, None, 0.8311, 0.6724, 0.7881),
        "RFCN": (0.8437, 0.0293, None, 0.8239, 0.7376, 0.8023),
        "PoolNet": (0.8551, 0.0293, None, 0.8799, 0.7363, 0.8420),
        "LVNet": (0.8815, 0.0207, 0.8263, 0.8672, 0.7653, 0.8414),
        "PDF-Net": (0.9112, 0.0149, None, 0.9144, 0.8027, 0.8860),
        "SeaNet": (0.9260, 0.0105, 0.8942),
        "CorrNet": (0.9380, 0.0098, 0.9129),
        "GeleNet": (0.9469, 0.0079, 0.9254),
        "FreMaNet": (0.9496, 0.0067, 0.9226),
        "IPDiff": (0.9557, 0.0054, 0.9362),
        "SPLG-Mamba, from its maps": (0.9564, 0.0053),
    },
    "eorssd": {
        "DeSPAR": (0.9408, 0.0060),
        "FreMaNet": (0.9428, 0.0048),
        "SPLG-Mamba, from its maps": (0.9447, 0.0041),
        "IPDiff": (0.9461, 0.0044),
    },
    "orsi4199": {
        "FreMaNet": (0.8810, 0.0270),
        "IPDiff": (0.8907, 0.0237),
        "DeSPAR": (0.8953, 0.0226),
    },
}

SHAPE_DIGESTS = {"orssd": "93ee16fc7ba5cb48"}
"""`compute_digest` of the test masks' shapes, in the order of their IDs."""


def get_published_metrics(masks: ImageFiles) -> PublishedMetrics:
    """Return the results on the test set with as many masks as `masks`. See `describe_mismatch`."""
    return {
        method: {
            name: value
            for name, value in zip(_METRIC_NAMES, row, strict=False)
            if value is not None
        }
        for method, row in _ROWS[_get_datasets_by_test_size()[len(masks)]].items()
    }


def describe_mismatch(masks: ImageFiles) -> str | None:
    """Return how `masks` differ from every official test set, or None if they match one."""
    datasets = _get_datasets_by_test_size()
    if not (dataset := datasets.get(len(masks))):
        return f"expected {' or '.join(map(str, datasets))} masks, got {len(masks)}"
    if not has_official_test_ids(dataset, masks):
        return f"the mask names differ from those of {dataset}"
    shapes = (read_image_shape(masks[name]) for name in sorted(masks, key=parse_image_id))
    if dataset in SHAPE_DIGESTS and compute_digest(shapes) != SHAPE_DIGESTS[dataset]:
        return f"the mask sizes differ from those of {dataset}"
    return None


def _get_datasets_by_test_size() -> dict[int, str]:
    return {sizes["test"]: dataset for dataset, sizes in SPLIT_SIZES.items()}
