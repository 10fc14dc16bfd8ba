"""Payloads to pixels and back. Colour always comes out as true RGB, depth as uint16."""

import io

import cv2
import numpy as np
import simplejpeg

from robomind_assets.media import jpeg, payloads
from robomind_assets.media.payloads import Bytes
from robomind_assets.model.layout import Array, Camera, Fit

# Pictures are decoded side by side in worker processes; OpenCV's own threads would only compete with them.
cv2.setNumThreads(0)
# JPEG's quantisation steps for luma and chroma, at quality 50.
FLAT_TABLES = [[50] * 64, [40] * 64]
ENCODED = ("jpeg", "png", "tiff")


def empty(camera: Camera, *leading: int, size: tuple[int, int] | None = None) -> Array:
    """Room for pictures of this camera: (..., height, width, 3) uint8, or (..., height, width, 1) uint16 for depth."""
    colour = camera.kind == "colour"
    return np.empty((*leading, *(size or camera.size), 3 if colour else 1), np.uint8 if colour else np.uint16)


def decode(data: Bytes, camera: Camera, size: tuple[int, int] | None = None) -> Array:
    out = empty(camera, size=size)
    decode_into(data, camera, out)
    return out


def decode_into(data: Bytes, camera: Camera, out: Array, fit: Fit = "stretch") -> None:
    """Fill `out`, resizing if the picture has another size. Raises ValueError if it does not decode."""
    encoding = payloads.encoding_of(data, camera)
    if encoding == "jpeg" and camera.kind == "colour":
        _decode_jpeg(data, camera, out, fit)
        return
    pixels = stored_pixels(data, camera)
    if camera.kind == "depth":
        if pixels.dtype not in (np.uint8, np.uint16) or camera.millimetres_per_unit != 1:
            pixels = whole_millimetres(pixels, camera.millimetres_per_unit)
    elif camera.colour_order == "bgr" or (camera.colour_order == "standard" and encoding in ENCODED):
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    resize_into(pixels, out, fit)


def stored_pixels(data: Bytes, camera: Camera) -> Array:
    """A picture in its own size and unit, with channels as OpenCV orders them."""
    encoding = payloads.encoding_of(data, camera)
    if encoding == "video":
        raise ValueError("a video packet decodes only with the others of its clip")
    if encoding in ENCODED:
        flags = cv2.IMREAD_COLOR if camera.kind == "colour" else cv2.IMREAD_ANYDEPTH
        decoded = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
        if decoded is None:
            raise ValueError(f"the {encoding.upper()} data are damaged")
        return decoded
    pixels = payloads.unpack(data) if encoding == "packed" else payloads.raw_pixels(data, camera)
    return pixels.reshape(-1).view(camera.pixel_dtype).reshape(camera.size) if camera.pixel_dtype else pixels


def whole_millimetres(depth: Array, millimetres_per_unit: int) -> Array:
    """Depth as uint16. Zero stands for no reading, as it does for depth cameras."""
    with np.errstate(over="ignore"):
        millimetres = np.nan_to_num(depth.astype(np.float32) * millimetres_per_unit, posinf=0)
    return np.asarray(millimetres.round().clip(0, 65535), np.uint16)


def _decode_jpeg(data: Bytes, camera: Camera, out: Array, fit: Fit) -> None:
    # The decoder writes either channel order at no cost, so swapped recordings need no second pass.
    order = "BGR" if camera.colour_order == "rgb" else "RGB"
    height, width = out.shape[:2]
    if camera.size == (height, width):
        try:
            if jpeg.decode(data, order, buffer=out).shape == out.shape:
                return
        except ValueError:
            pass  # It is larger than its camera's first picture, or damaged. What follows tells which.
    stored = payloads.jpeg_size(data)
    if stored[0] * stored[1] > payloads.MAX_PIXELS:
        raise ValueError(f"a picture of {stored[0]}x{stored[1]} is past the limit of {payloads.MAX_PIXELS:,} pixels")
    if fit != "stretch":
        height, width = scaled_size(stored, (height, width), fit)
    # Only halvings have fast paths in libjpeg-turbo; its other scales are slower than a full decode.
    shrink = next((n for n in (8, 4, 2) if stored[0] // n >= height and stored[1] // n >= width), 1)
    least = {"min_height": -(-stored[0] // shrink), "min_width": -(-stored[1] // shrink)}
    resize_into(jpeg.decode(data, order, **least), out, fit, stored)


def scaled_size(size: tuple[int, int], target: tuple[int, int], fit: Fit) -> tuple[int, int]:
    """A whole picture's size once it fits within the target ("pad") or covers it ("crop"), truncated as by openpi."""
    if fit == "stretch":
        return target
    ratio = (max if fit == "pad" else min)(size[0] / target[0], size[1] / target[1])
    least = (1, 1) if fit == "pad" else target
    return max(least[0], int(size[0] / ratio)), max(least[1], int(size[1] / ratio))


def centred(inner: tuple[int, int], outer: tuple[int, int]) -> tuple[slice, slice]:
    """Rows and columns, with the odd pixel left over below or to the right."""
    top, left = (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2
    return slice(top, top + inner[0]), slice(left, left + inner[1])


def resize_into(pixels: Array, out: Array, fit: Fit = "stretch", full_size: tuple[int, int] | None = None) -> None:
    """`full_size` is that of a picture which was decoded at a reduced scale."""
    target = out.shape[:2]
    if (scaled := scaled_size(full_size or pixels.shape[:2], target, fit)) == target:
        _stretch_into(pixels, out)
        return
    whole = np.empty((*scaled, out.shape[2]), out.dtype)
    _stretch_into(pixels, whole)
    if fit == "pad":
        out[...] = 0
        out[centred(scaled, target)] = whole
    else:
        out[...] = whole[centred(target, scaled)]


def _stretch_into(pixels: Array, out: Array) -> None:
    height, width = out.shape[:2]
    if pixels.shape[:2] == (height, width):
        out[...] = pixels.reshape(out.shape)
    elif out.shape[2] == 1:
        # Averaging depth across an edge would invent surfaces.
        out[..., 0] = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    else:
        # Bilinear sampling skips pixels beyond a halving, which aliases; area averaging is slower, so only then.
        skips = pixels.shape[0] > 2 * height or pixels.shape[1] > 2 * width
        cv2.resize(pixels, (width, height), dst=out, interpolation=cv2.INTER_AREA if skips else cv2.INTER_LINEAR)


def encode_jpeg(rgb: Array, quality: int = 90) -> bytes:
    """A standard JPEG, which every viewer shows in true colour."""
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), quality, "RGB", "420"))


def encode_rendition(rgb: Array, quality: int) -> bytes:
    """A standard JPEG for a model, with one step at every frequency. JPEG's usual tables are tuned to the eye.

    At quality 90 the PSNR is theirs in 30% fewer bytes, and half of decoding time goes by the byte.
    """
    from PIL import Image

    encoded = io.BytesIO()
    Image.fromarray(rgb).save(encoded, "JPEG", quality=quality, qtables=FLAT_TABLES, subsampling="4:2:0")
    return encoded.getvalue()


def encode_png(pixels: Array) -> bytes:
    """A standard PNG of RGB pixels or of depth."""
    return cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
