"""`near_duplicate` and `similar` with a real model, on real footage. It fails if a copy is missed or a take accused.

    python -m benchmarks.similar FOLDER_OF_MP4_CLIPS [--model facebook/dinov2-small]

Each clip gives two halves, which are separate takes in one scene. Its first half also gives a copy that is trimmed,
scaled down and encoded twice more, and a harder take: the very same motion, at an uneven pace.
"""

import argparse
import io
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.timing import print_table
from tests.factories import Project
from tests.test_similar import add_footage, near_duplicates


def decoded(file: object, width: int) -> list[np.ndarray]:
    with av.open(file) as container:
        frames = container.decode(video=0)
        return [frame.to_ndarray(format="rgb24", width=width, height=width * 9 // 16) for frame in frames]


def through_h264(pictures: list[np.ndarray]) -> list[np.ndarray]:
    with av.open(buffer := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 24, options={"crf": "28", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        for frame in [*map(av.VideoFrame.from_ndarray, pictures), None]:
            container.mux(stream.encode(frame))
    return decoded(io.BytesIO(buffer.getvalue()), 320)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        project, expected = Project(Path(folder)), {}
        for clip in sorted(arguments.clips.glob("*.mp4")):
            pictures = decoded(clip, 448)
            first, second = pictures[: len(pictures) // 2], pictures[len(pictures) // 2 :]
            steps = np.arange(len(first))
            uneven = np.clip(steps + 8 * np.sin(steps / 20), 0, len(first) - 1).astype(int)
            original = add_footage(project, f"{clip.stem}-first", first)
            add_footage(project, f"{clip.stem}-second", second)
            add_footage(project, f"{clip.stem}-uneven", [first[step] for step in uneven])
            expected[add_footage(project, f"{clip.stem}-copy", through_h264(first[20:-15]), quality=60)] = original
        project.configure(f'similarity.model = "{arguments.model}"')
        project.build()
        data = project.open()
        found, rows = near_duplicates(data), []
        for key in data.episodes()["episode_key"].to_pylist():
            nearest = (
                f"{Path(row['episode_key']).parts[-3]} ({row['similarity']:.3f})"
                for row in data.similar(key, 2).to_pylist()
            )
            rows.append([Path(key).parts[-3], ", ".join(nearest), found[key]["value"] if key in found else ""])
        print_table(["Episode", "Most similar", "near_duplicate"], rows)
        if found.keys() != expected.keys() or any(expected[key] not in found[key]["message"] for key in found):
            raise SystemExit("The findings are not those of the copies.")
        print(f"All {len(expected)} copies are found, and none of the {len(rows) - len(expected)} takes is marked.")


if __name__ == "__main__":
    main()
