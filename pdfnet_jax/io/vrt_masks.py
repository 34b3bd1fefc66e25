"""Edits of a VRT's element tree that preserve the mask bands of its sources."""

import copy
from collections.abc import Collection
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from rasterio.dtypes import dtype_rev, typename_fwd

_PIXEL_SOURCE_TAGS = ("SimpleSource", "ComplexSource")


def attach_mask_file(dataset: Any, source: str, mask_source: str) -> Element:
    """Return a VRT of the open `dataset` at `source`, whose mask band is at `mask_source`."""
    root = Element("VRTDataset", rasterXSize=str(dataset.width), rasterYSize=str(dataset.height))
    for number, dtype, nodata in zip(
        dataset.indexes, dataset.dtypes, dataset.nodatavals, strict=True
    ):
        data_type = typename_fwd[dtype_rev[dtype]]
        band = SubElement(root, "VRTRasterBand", dataType=data_type, band=str(number))
        if nodata is not None:
            _set_child(band, "NoDataValue", str(nodata))
        band.append(_create_source(source, number))
    _add_mask_band(root).append(_create_source(mask_source, 1))
    return root


def propagate_source_masks(root: Element, masked_sources: Collection[Element]) -> None:
    """Give a VRT without a mask of its own the union of its sources' masks. GDAL would drop them.

    Args:
        root: The VRT, which is modified.
        masked_sources: The filename elements whose rasters have a mask band or an alpha band.
    """
    if not masked_sources or has_mask(root):
        return
    bands = root.findall("VRTRasterBand")
    if (warp_options := root.find("GDALWarpOptions")) is not None:
        if (
            root.find("VRTRasterBand/NoDataValue") is None
        ):  # Otherwise masked pixels get that value.
            number = str(len(bands) + 1)
            alpha_band = SubElement(root, "VRTRasterBand", bands[0].attrib, band=number)
            _set_child(alpha_band, "ColorInterp", "Alpha")
            _set_child(warp_options, "DstAlphaBand", number)
        return
    sources = [child for child in bands[0] if child.find("SourceFilename") is not None]
    _add_mask_band(root).extend(map(_to_mask_source, sources))
    for source in root.findall("VRTRasterBand/*"):
        if source.tag in _PIXEL_SOURCE_TAGS and source.find("SourceFilename") in masked_sources:
            source.tag = "ComplexSource"  # Its masked pixels must not cover those of another.
            _set_child(source, "UseMaskBand", "true")


def has_mask(root: Element) -> bool:
    """Return whether a VRT has a mask band or an alpha band."""
    colors = (element.text or "" for element in root.iter("ColorInterp"))
    return root.find(".//MaskBand") is not None or "alpha" in map(str.lower, colors)


def _to_mask_source(source: Element) -> Element:
    mask_source = Element("ComplexSource")
    tags = ("SourceFilename", "SrcRect", "DstRect")
    mask_source.extend(copy.copy(child) for child in source if child.tag in tags)
    _set_child(mask_source, "SourceBand", f"mask,{source.findtext('SourceBand', '1')}")
    _set_child(mask_source, "NODATA", "0")
    return mask_source


def _create_source(filename: str, band_number: int) -> Element:
    source = Element("SimpleSource")
    SubElement(source, "SourceFilename", relativeToVRT="0").text = filename
    _set_child(source, "SourceBand", str(band_number))
    return source


def _add_mask_band(root: Element) -> Element:
    return SubElement(SubElement(root, "MaskBand"), "VRTRasterBand", dataType="Byte")


def _set_child(parent: Element, tag: str, text: str) -> None:
    child = parent.find(tag)
    (SubElement(parent, tag) if child is None else child).text = text
