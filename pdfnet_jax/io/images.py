"""Decoding and encoding of plain images with Pillow."""

import base64
import io
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import MAX_PIXELS, RGB, Mask
from pdfnet_jax.io.files import SUPPORTED_FORMATS, File, InMemoryFile, detect_driver, read_signature

HIGH_BIT_DEPTH_MODES = ("I", "F")
"""The prefixes of the Pillow modes that have more than 8 bits per channel."""

_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF")


def to_rgb(image: Image.Image) -> RGB:
    """Convert a PIL image to an RGB array, and discard its alpha channel."""
    # Pillow warns if a palette with transparency is converted directly to RGB.
    image = image.convert("RGBA") if image.mode == "P" else image
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def get_opaque_mask(image: Image.Image) -> Mask | None:
    """Return the mask of the pixels with alpha > 0, or None if that is all of them."""
    if not image.has_transparency_data:
        return None
    is_opaque = np.asarray(image.convert("RGBA").getchannel("A")) > 0
    return None if is_opaque.all() else is_opaque


def encode_png(
    pixels: UInt8[np.ndarray, "h w *channels"],
    provenance: str = "",
    texts: Mapping[str, str] | None = None,
) -> bytes:
    """Encode `pixels` as PNG, with text chunks: any `provenance` as "Source", and then `texts`."""
    buffer, metadata = io.BytesIO(), PngImagePlugin.PngInfo()
    for keyword, text in {"Source": provenance, **(texts or {})}.items():
        if text:  # Uncompressed, because Pillow rejects a compressed chunk of over 1 MiB.
            metadata.add_text(keyword, text)
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3, pnginfo=metadata)
    return buffer.getvalue()


def encode_webp(image: Image.Image, max_bytes: int, quality: int = 60) -> bytes:
    """Encode `image` as lossy WebP, downscaled until the result has at most `max_bytes`."""
    while True:
        image.save(buffer := io.BytesIO(), "WEBP", quality=quality, method=1)
        if buffer.tell() <= max_bytes:
            return buffer.getvalue()
        image = image.resize([max(length * 3 // 4, 1) for length in image.size])


def to_data_url(content: bytes, media_type: str) -> str:
    """Encode `content` as a base64 data URL."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def is_plain_jpeg(content: bytes) -> bool:
    """Return whether `content` is an RGB JPEG without EXIF rotation.

    Any decoder then gives the same pixels as `load_image` followed by `to_rgb`.
    """
    image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return image.format == "JPEG" and image.mode == "RGB" and orientation == 1


def load_image(file: File) -> Image.Image:
    """Decode an image and apply its EXIF orientation.

    Raises:
        InputError: If the file is unreadable, or has more than `MAX_PIXELS` pixels.
    """
    with _open_with_pillow(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return image


def read_exif_orientation(file: File) -> int:
    """Read the EXIF orientation, even of a TIFF that Pillow cannot decode. The default is 1."""
    exif = Image.Exif()
    with _open_stream(file) as stream, suppress(OSError, SyntaxError, ValueError, struct.error):
        if detect_driver(file) != "GTiff":
            exif = Image.open(stream, formats=_PILLOW_FORMATS).getexif()
        elif b"*" in read_signature(file)[:4]:  # Classic TIFF only: cameras do not write BigTIFF.
            exif.load_from_fp(stream)
        return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def read_image_shape(file: File) -> tuple[int, int]:
    """Read the stored height and width from the header, without decoding the pixels."""
    with _open_with_pillow(file) as image:
        return image.height, image.width


def read_png_text(file: File, keyword: str) -> str | None:
    """Read a text chunk that precedes the pixels, or return None if there is none."""
    with _open_with_pillow(file) as image:
        return image.info.get(keyword)


def _open_stream(file: File) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(file.content) if isinstance(file, InMemoryFile) else file.open("rb")


@contextmanager
def _open_with_pillow(file: File) -> Iterator[ImageFile.ImageFile]:
    """Open an image lazily, and reraise errors as `InputError`, including those of decoding."""
    try:
        with _open_stream(file) as stream:
            image = Image.open(stream, formats=_PILLOW_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{file}: exceeds the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{file}: not a readable {SUPPORTED_FORMATS}") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{file}: cannot be read: {cause}") from error
