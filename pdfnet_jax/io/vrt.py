"""Sanitization of GDAL virtual rasters (VRT), which may reference only local rasters.

GDAL parses a VRT leniently, and a VRT can run code or fetch a URL. GDAL therefore never receives
the user's XML, only a copy that is serialized from the validated element tree.
"""

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from rasterio.enums import MaskFlags

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import detect_driver, find_mask_file
from pdfnet_jax.io.vrt_masks import attach_mask_file, has_mask, propagate_source_masks

MAX_NESTING_DEPTH, MAX_SOURCE_COUNT = 4, 100_000

_SOURCE_ELEMENTS = ("SourceFilename", "SourceDataset")
_IGNORED_ELEMENTS = ("Overview", "OverviewList", "Histograms", "GDALRasterAttributeTable")
_ALLOWED_ELEMENTS = frozenset(
    """VRTDataset SRS GeoTransform GCPList GCP Metadata MDI VRTRasterBand MaskBand
    ColorInterp NoDataValue HideNoDataValue ColorTable Entry Description UnitType Offset
    Scale CategoryNames Category SimpleSource ComplexSource AveragedSource
    NoDataFromMaskSource SourceFilename SourceBand SourceProperties SrcRect DstRect
    ScaleOffset ScaleRatio NODATA UseMaskBand LUT Exponent SrcMin SrcMax DstMin DstMax
    Clip ColorTableComponent MaskValueThreshold RemappedValue BlockXSize BlockYSize
    GDALWarpOptions WarpMemoryLimit ResampleAlg WorkingDataType Option SourceDataset
    Transformer ApproxTransformer MaxError BaseTransformer GenImgProjTransformer
    SrcGeoTransform SrcInvGeoTransform DstGeoTransform DstInvGeoTransform
    ReprojectTransformer ReprojectionTransformer SourceSRS TargetSRS Options BandList
    BandMapping SrcNoDataReal SrcNoDataImag DstNoDataReal DstNoDataImag SrcAlphaBand
    DstAlphaBand Cutline CutlineBlendDist MaxErrorForward MaxErrorReverse SrcGCPTransformer
    GCPTransformer Order Reversed Refine MinimumGcps Tolerance SrcTPSTransformer
    TPSTransformer SrcApproxErrorInPixel SrcRPCTransformer RPCTransformer HeightOffset
    HeightScale DEMInterpolation DEMApplyVDatumShift DEMMissingValue PixErrThreshold""".split()
)
_ALLOWED_ATTRIBUTES = frozenset(
    """rasterXSize rasterYSize subClass dataAxisToSRSAxisMapping coordinateEpoch Projection
    Id Info Pixel Line X Y Z domain key dataType band blockXSize blockYSize c1 c2 c3 c4
    resampling relativeToVRT shared RasterXSize RasterYSize DataType BlockXSize
    BlockYSize xOff yOff xSize ySize name src dst""".split()
)
_ALLOWED_SUBCLASSES = ("VRTSourcedRasterBand", "VRTWarpedDataset", "VRTWarpedRasterBand")
# Empty, WKT, a PROJ string or an EPSG code. GDAL would resolve other text as a file or a URL.
_INLINE_CRS = re.compile(r"$|[A-Za-z_]+\[|\+proj=|EPSG:\d+$")


def sanitize_vrt(
    path: Path, open_source: Callable[[Path], AbstractContextManager[Any]]
) -> tuple[str, list[Path]]:
    """Validate a VRT against the allowlists, inline its nested VRTs, and keep its sources' masks.

    Args:
        path: The VRT file.
        open_source: Opens a source that is not a VRT with rasterio. It raises to reject one.

    Returns:
        The XML to pass to GDAL, and the paths of all direct and indirect sources.

    Raises:
        InputError: If a VRT is malformed, uses a disallowed feature or exceeds a limit.
    """
    source_paths: list[Path] = []
    mask_paths: list[Path] = []

    @functools.cache
    def rewrite_raster(raster_path: Path) -> tuple[str, bool]:
        with open_source(raster_path) as dataset:
            source = _format_source(dataset)
            if not (mask_path := find_mask_file(raster_path)):
                return source, MaskFlags.per_dataset in dataset.mask_flag_enums[0]
            mask_paths.append(mask_path)
            with open_source(mask_path) as mask_dataset:  # GDAL's sidecar lookup is disabled.
                root = attach_mask_file(dataset, source, _format_source(mask_dataset))
        return ElementTree.tostring(root, "unicode"), True

    def rewrite_vrt(vrt_path: Path, depth: int) -> tuple[str, bool]:
        """Return the XML, and whether the result has a mask."""
        root, masked_sources = _parse_vrt(vrt_path), set()
        for element in root.iter():
            _validate_element(element, vrt_path)
            if element.tag not in _SOURCE_ELEMENTS:
                continue
            source_paths.append(source_path := _resolve_source(element, vrt_path))
            if depth > MAX_NESTING_DEPTH or len(source_paths) > MAX_SOURCE_COUNT:
                raise InputError(
                    f"{path}: exceeds the limit of {MAX_NESTING_DEPTH} nested VRTs or "
                    f"{MAX_SOURCE_COUNT:,} sources"
                )
            element.attrib = {"relativeToVRT": "0"}
            if detect_driver(source_path) == "VRT":
                element.text, is_masked = rewrite_vrt(source_path, depth + 1)
            else:
                element.text, is_masked = rewrite_raster(source_path)
            if is_masked:
                masked_sources.add(element)
        propagate_source_masks(root, masked_sources)
        return ElementTree.tostring(root, "unicode"), has_mask(root)

    xml, _ = rewrite_vrt(path, 1)
    return xml, list(dict.fromkeys(source_paths + mask_paths))


def _format_source(dataset: Any) -> str:
    return f"vrt://{dataset.name}?if={dataset.driver}"  # Restricts GDAL to this driver.


def _parse_vrt(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: not a readable VRT: {error}") from error
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if not _is_ignored(child, parent)]
    return root


def _is_ignored(element: ElementTree.Element, parent: ElementTree.Element) -> bool:
    """Return True for overviews and non-RPC metadata, which are unused and can reference files."""
    is_rpc = element.get("domain") == "RPC" or parent.tag == "RPCTransformer"
    return element.tag in _IGNORED_ELEMENTS or (element.tag == "Metadata" and not is_rpc)


def _validate_element(element: ElementTree.Element, vrt_path: Path) -> None:
    violations = [f"attribute {name}" for name in element.attrib if name not in _ALLOWED_ATTRIBUTES]
    subclass = element.get("subClass")
    if element.tag not in _ALLOWED_ELEMENTS:
        violations = [f"element {element.tag}"]
    elif subclass is not None and subclass not in _ALLOWED_SUBCLASSES:
        violations = [f"subClass {subclass}"]
    elif element.tag.endswith("SRS") or "Projection" in element.attrib:
        crs_text = element.get("Projection", element.text or "").strip()
        if not _INLINE_CRS.match(crs_text):
            violations = ["CRS (expected WKT, a PROJ string or an EPSG code)"]
    if violations:
        raise InputError(
            f"{vrt_path}: unsupported {violations[0]}; a VRT may only mosaic or warp local rasters"
        )


def _resolve_source(element: ElementTree.Element, vrt_path: Path) -> Path:
    name = (element.text or "").strip()
    # As in GDAL, the sources of a symbolic link are relative to its target.
    vrt_directory = (vrt_path.resolve() if vrt_path.is_symlink() else vrt_path).parent
    base_directory = vrt_directory if element.get("relativeToVRT") == "1" else Path()
    path = base_directory.absolute() / name
    if name.startswith(("/vsi", "//", "\\\\")) or "?" in str(path) or not path.is_file():
        raise InputError(
            f"{vrt_path}: invalid source: expected a local file, got {name.partition('?')[0]}"
        )
    return path
