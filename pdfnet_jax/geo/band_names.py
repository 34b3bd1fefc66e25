"""The red, green and blue bands of Sentinel-2 and Landsat, from names such as B04 or SR_B4."""

import re
from collections.abc import Sequence

# As in B4, B04, B8A, SR_B4, B04_10m or "B4, central wavelength 665 nm". The lowercase b1, b2 and so
# on are only positions, or the bands of MODIS, unless they are zero-padded and stand alone.
_BAND_NAME = re.compile(
    r"(?:(?:(?i:sr|toa)_|(?:L[CETO]0\d|S2[A-D]|T\d\d[A-Z]{3})_\w+_)?B|b(?=0\d$|8a$))"
    r"(?P<number>\d\d?(?i:a)?)(?:_\d\dm|, central wavelength .*)?"
)
_OLI_RGB_NUMBERS = ("4", "3", "2")  # Landsat 8 and 9, and Sentinel-2.
_TM_RGB_NUMBERS = ("3", "2", "1")  # Landsat 4, 5 and 7.


def find_sensor_rgb_bands(descriptions: Sequence[str]) -> tuple[int, ...]:
    """Return the 1-based positions of red, green and blue, or () unless the names identify them."""
    numbers = _parse_band_numbers(descriptions)
    rgb_numbers = _infer_rgb_numbers(numbers, descriptions)
    if not all(numbers.count(number) == 1 for number in rgb_numbers):
        return ()
    return tuple(numbers.index(number) + 1 for number in rgb_numbers)


def has_ambiguous_band_names(descriptions: Sequence[str]) -> bool:
    """Return whether the names include B1, B2 and B3, but do not identify the sensor."""
    numbers = _parse_band_numbers(descriptions)
    return set(_TM_RGB_NUMBERS) <= set(numbers) and not _infer_rgb_numbers(numbers, descriptions)


def _parse_band_numbers(descriptions: Sequence[str]) -> list[str]:
    """Return the band number in each description, such as "4" or "8A", or "" if it has none."""
    matches = (_BAND_NAME.fullmatch(description.strip()) for description in descriptions)
    return [match["number"].upper().lstrip("0") if match else "" for match in matches]


def _infer_rgb_numbers(numbers: list[str], descriptions: Sequence[str]) -> tuple[str, ...]:
    present, text = set(numbers), " ".join(descriptions).upper()
    if re.search(r"\bL[ET]0\d_|ST_B6|B6_VCID", text):
        return _TM_RGB_NUMBERS
    if "1" not in present or re.search(r"B0\d|B8A|\bL[CO]0\d_|S[RT]_B(6|10)", text):
        return _OLI_RGB_NUMBERS
    if {"5", "7"} <= present and "6" not in present:  # Band 6 of TM is thermal, so is often absent.
        return _TM_RGB_NUMBERS
    if {"9", "10", "11"} <= present and "12" not in present:
        return _OLI_RGB_NUMBERS
    return _TM_RGB_NUMBERS if tuple(numbers[:3]) == _TM_RGB_NUMBERS and "4" not in present else ()
