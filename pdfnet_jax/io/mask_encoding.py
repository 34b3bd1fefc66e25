"""Inference of which mask values are objects, background and ignored.

The encoding is inferred for a whole dataset, because a single mask is often ambiguous.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pdfnet_jax.errors import InputError

Code = int | float
"""A pixel's gray value, class index or palette index, or `COLOR_OFFSET` plus its 0xRRGGBB."""

INVALID_CODE = -1  # Replaces NaN and negative values.
COLOR_OFFSET = 2**24
CLASS_INDICES = range(1, 32)
WHITE_CODES = frozenset({255, 65535})
AMBIGUITY_HINT = "set `mask_objects` and `mask_void`"

_VOC_IGNORE_CODE = COLOR_OFFSET + 0xE0E0C0


@dataclass(frozen=True)
class MaskStatistics:
    """A summary of the values in one mask.

    Attributes:
        name: Identifies the mask in error messages.
        codes: The distinct codes. Empty if soft edges or lossy compression produce too many.
        nodata: The nodata tag, if it is nonzero.
        border_code: The most frequent code along the border.
        has_black: Whether any pixel is black or nearly black.
        has_color: Whether any pixel is not gray.
        has_class_and_white: Whether there are both white pixels and a region of a class index.
        is_normalized: Whether the mask was scaled from [0, 1], so that its 255 was a 1.
        has_scaled_indices: Whether it was class indices divided by 255, as from `ToTensor`.
    """

    name: str
    codes: frozenset[Code]
    nodata: Code | None
    border_code: Code
    has_black: bool
    has_color: bool
    has_class_and_white: bool
    is_normalized: bool
    has_scaled_indices: bool


@dataclass(frozen=True)
class MaskEncoding:
    """The meaning of the codes in a dataset's masks.

    Attributes:
        object_codes: The codes of objects, if the user specified them.
        ignore_codes: The codes of unlabeled pixels.
        background_codes: The codes of the background.
        is_soft: Whether any mask has soft edges or compression artifacts.
        is_true_class_one: Whether True and 1.0 in an array are the class index 1, instead of 255.
    """

    object_codes: frozenset[Code] = frozenset()
    ignore_codes: frozenset[Code] = frozenset()
    background_codes: frozenset[Code] = frozenset({0})
    is_soft: bool = False
    is_true_class_one: bool = False


def resolve_encoding(
    masks: Sequence[MaskStatistics],
    *,
    object_values: Sequence[int] = (),
    ignore_values: Sequence[int] = (),
) -> MaskEncoding:
    """Infer a dataset's mask encoding from the statistics of its masks.

    Args:
        masks: The statistics of each mask.
        object_values: The user's values, palette indices or colors (0xRRGGBB) of objects.
        ignore_values: The same for unlabeled pixels.

    Raises:
        InputError: If the masks are ambiguous, or none contains any of `object_values`.
    """
    encoding = _infer_codes(masks, object_values, ignore_values)
    object_codes, ignore_codes = encoding.object_codes, encoding.ignore_codes
    is_true_class_one = (
        (1 in object_codes | ignore_codes or 255 in ignore_codes)
        and 255 not in object_codes
        and not any(mask.has_scaled_indices for mask in masks)
    )
    return replace(encoding, is_true_class_one=is_true_class_one)


def _infer_codes(
    masks: Sequence[MaskStatistics], object_values: Sequence[int], ignore_values: Sequence[int]
) -> MaskEncoding:
    object_codes, user_ignore_codes = _to_codes(object_values), _to_codes(ignore_values)
    nodata_codes = {mask.nodata for mask in masks if mask.nodata is not None}
    codes = {code for mask in masks for code in mask.codes}
    is_soft = not all(mask.codes for mask in masks)
    if object_codes:
        if masks and not is_soft and not any(_has_any_code(mask, object_codes) for mask in masks):
            raise InputError(
                f"{masks[0].name}: invalid `mask_objects`: expected a value that occurs in this "
                f"or another mask, got {', '.join(map(str, object_values))}"
            )
        return MaskEncoding(
            object_codes, (user_ignore_codes | nodata_codes | {INVALID_CODE}) - object_codes
        )
    ignore_codes = user_ignore_codes | _infer_ignore_codes(
        masks, codes - user_ignore_codes, nodata_codes, is_soft=is_soft
    )
    class_codes = codes - ignore_codes
    fill_codes = (codes & ignore_codes) - user_ignore_codes
    if fill_codes and len(class_codes) == 1 and 0 not in class_codes and not is_soft:
        # GIS tools rasterize polygons onto nodata, which is then the only background.
        return MaskEncoding(ignore_codes=user_ignore_codes, background_codes=frozenset(fill_codes))
    if class_codes == {0, 1, 255} and not is_soft:
        _reject_ambiguous_white(masks)
    background_code = _infer_background_code(masks, class_codes, ignore_codes, is_soft=is_soft)
    return MaskEncoding(
        ignore_codes=ignore_codes, background_codes=frozenset({background_code}), is_soft=is_soft
    )


def _to_codes(values: Sequence[int]) -> frozenset[Code]:
    """Interpret each value both as a gray value and as a color. 0xFFFFFF is the gray value 255."""
    color_codes = (
        value // 0x010101 if value % 0x010101 == 0 else COLOR_OFFSET + value
        for value in values
        if 0 <= value < COLOR_OFFSET
    )
    return frozenset((*values, *color_codes))


def _has_any_code(mask: MaskStatistics, codes: frozenset[Code]) -> bool:
    return bool(mask.codes & codes) or (mask.is_normalized and 255 in mask.codes and 1 in codes)


def _reject_ambiguous_white(masks: Sequence[MaskStatistics]) -> None:
    """If objects are mostly 1, a mask of 0 and 255 may be an empty tile with unlabeled pixels."""
    names_with_1, names_with_255 = (
        [mask.name for mask in masks if code in mask.codes] for code in (1, 255)
    )
    if len(names_with_1) >= len(names_with_255) and set(names_with_1).isdisjoint(names_with_255):
        raise InputError(
            f"{names_with_255[0]}: ambiguous mask: 255 may be objects or the ignore value, "
            f"because objects are 1 in {names_with_1[0]}; {AMBIGUITY_HINT}"
        )


def _infer_ignore_codes(
    masks: Sequence[MaskStatistics], codes: set[Code], nodata_codes: set[Code], *, is_soft: bool
) -> set[Code]:
    ignore_codes: set[Code] = {INVALID_CODE}
    if len(codes - {_VOC_IGNORE_CODE}) >= 2:
        ignore_codes.add(_VOC_IGNORE_CODE)
    has_class_and_white = any(mask.has_class_and_white for mask in masks)
    if has_class_and_white and len(codes - WHITE_CODES - ignore_codes) >= 2:
        ignore_codes |= WHITE_CODES
    for nodata in nodata_codes:
        other_codes = codes - ignore_codes - {nodata}
        # If there are only two classes, the one that is tagged as nodata is still a class.
        is_class = other_codes == {0} or (len(other_codes) == 1 and nodata in CLASS_INDICES)
        if (
            (other_codes and not is_class)
            or (is_soft and nodata not in (1, *WHITE_CODES))
            or codes == {nodata}
        ):
            ignore_codes.add(nodata)
    return ignore_codes


def _infer_background_code(
    masks: Sequence[MaskStatistics],
    class_codes: set[Code],
    ignore_codes: frozenset[Code],
    *,
    is_soft: bool,
) -> Code:
    border_counts = Counter(
        mask.border_code for mask in masks if mask.border_code not in ignore_codes
    )
    if 0 in class_codes or not border_counts:
        return 0
    border_code = border_counts.most_common(1)[0][0]
    if any(mask.has_color for mask in masks):
        has_black = any(mask.has_black for mask in masks)
        return border_code if (is_soft or len(class_codes) > 1) and not has_black else 0
    if len(class_codes) != 2 or is_soft:
        return 0
    min_code, max_code = sorted(class_codes)
    return border_code if min_code in CLASS_INDICES and max_code in WHITE_CODES else min_code
