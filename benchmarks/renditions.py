"""What a 224x224 rendition loses against the picture resized on the fly, for each warehouse that you name."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

import robomind_assets as rm
from benchmarks.timing import print_table
from robomind_assets.media import pictures
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.layout import Array

SIZE, QUALITY, FRAME_STEP = (224, 224), 90, 25


def ssim(one: Array, other: Array) -> float:
    """The mean over all channels, with the usual Gaussian window and constants."""

    def local(values: Array) -> Array:
        return cv2.GaussianBlur(values, (11, 11), 1.5)

    a, b, low, high = one.astype(np.float64), other.astype(np.float64), (0.01 * 255) ** 2, (0.03 * 255) ** 2
    product, squares = local(a) * local(b), local(a) ** 2 + local(b) ** 2
    structure = (2 * (local(a * b) - product) + high) / (local(a * a + b * b) - squares + high)
    return float(np.mean((2 * product + low) / (squares + low) * structure))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("warehouses", type=Path, nargs="+")
    rows = []
    for release in (rm.open(each).source for each in parser.parse_args().warehouses):
        cameras = [(at, each.key) for at in range(len(release.episodes)) for each in release.layout(at).colour_cameras]
        clips = (release.clip(*each) for each in cameras)
        resized = [each for clip in clips for each in ClipReader().decode(clip, range(0, len(clip), FRAME_STEP), SIZE)]
        for tables, encode in {"flat (ours)": pictures.encode_rendition, "usual": pictures.encode_jpeg}.items():
            measured = []
            for pixels in resized:
                decoded = simplejpeg.decode_jpeg(data := encode(pixels, QUALITY))
                measured.append((cv2.PSNR(decoded, pixels), ssim(decoded, pixels), len(data) / 1000))
            rows.append([release.dataset, tables, *map("{:.3g}".format, np.mean(measured, axis=0))])
    print_table(["Dataset", "Quantisation tables", "PSNR, dB", "SSIM", "KB"], rows)


if __name__ == "__main__":
    main()
