"""Decode a DICOM file as a viewer shows it: rescaled, in its own window, and with the least value black.

A window is the range of grey values that a file asks to have stretched from black to white.
"""

import io
from typing import Any

import numpy as np
from PIL import Image

from ccl_dist.core.arrays import Floats

HEAD_BYTES = 132
"""A DICOM file starts with a preamble of 128 bytes, and then the letters DICM."""


def is_dicom(content: bytes) -> bool:
    return content[HEAD_BYTES - 4 : HEAD_BYTES] == b"DICM"


def shown(content: bytes, max_pixels: int) -> Image.Image:
    """Return the 8-bit image that a viewer would show. A file of several frames is refused."""
    import pydicom
    from pydicom.pixels import apply_color_lut, get_decoder

    file = pydicom.dcmread(io.BytesIO(content))
    if "Rows" not in file:
        raise ValueError("this DICOM file holds no image")
    if int(file.get("NumberOfFrames") or 1) > 1:
        raise ValueError(f"it has {file.NumberOfFrames} frames; save each as a file of its own")
    if file.Rows * file.Columns > max_pixels:
        raise Image.DecompressionBombError

    syntax = file.file_meta.TransferSyntaxUID
    if not get_decoder(syntax).is_available:
        raise ImportError(f"{syntax.name} needs one of pydicom's decoders. Run: pip install pylibjpeg[all]")

    pixels = file.pixel_array
    interpretation = file.PhotometricInterpretation
    if interpretation == "PALETTE COLOR":
        colours = apply_color_lut(pixels, file)
        brightness = colours / np.iinfo(colours.dtype).max
    elif pixels.ndim == 3:  # pydicom has made it RGB
        brightness = pixels / (2**file.BitsStored - 1)
    else:
        brightness = _windowed(pixels, file)
    if interpretation == "MONOCHROME1":  # its least value is white
        brightness = 1 - brightness
    return Image.fromarray((255 * brightness).round().astype(np.uint8))


def _windowed(pixels: np.ndarray, file: Any) -> Floats:
    """Scale grey pixels to [0, 1] across the file's first window or lookup table, or else across their own range."""
    from pydicom.pixels import apply_modality_lut, apply_voi_lut

    for keyword in ("RescaleSlope", "RescaleIntercept", "VOILUTFunction"):
        if keyword in file and file[keyword].is_empty:  # as anonymisers leave them, and pydicom cannot take them
            del file[keyword]
    values = apply_modality_lut(pixels, file)  # in the scanner's physical units, such as Hounsfield's
    if file.get("VOILUTSequence"):  # a lookup table (LUT) for the values of interest (VOI)
        values = apply_voi_lut(values.astype(np.int64), file)
        table_bits = file.VOILUTSequence[0].LUTDescriptor[2]
        low = 0
        high = 2**table_bits - 1
    elif file.get("WindowCenter") is not None and file.get("WindowWidth"):  # a width of 0 means none
        with np.errstate(over="ignore"):
            values = apply_voi_lut(values, file)
            low, high = apply_voi_lut(np.array([-np.inf, np.inf]), file)  # the range that pydicom maps a window onto
    else:
        low = values.min()
        high = values.max()
    span = (float(high) - float(low)) or 1  # an image of one grey has no range
    return ((values.astype(float) - low) / span).clip(0, 1)
