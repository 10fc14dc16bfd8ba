"""Each episode's embedding by a pretrained image model, and the thumbnails by which its copies are recognised."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.imports import require
from robomind_assets.lake import columns
from robomind_assets.lake.columns import Column
from robomind_assets.media.clips import DamagedPicture
from robomind_assets.media.picture_sequence import PictureSequence
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array, Camera, Layout, Signal, digest
from robomind_assets.model.records import EMBEDDING
from robomind_assets.pipeline.derived.derivation import Derivation, Output, Postponed, Workspace
from robomind_assets.pipeline.derived.results import Result, stored_values
from robomind_assets.pipeline.derived.stage import layouts_of
from robomind_assets.quality import footage
from robomind_assets.settings.similarity import Similarity

METHOD = "mean of the last layer@2"
THUMBNAILS = Signal(name="thumbnail", dtype="int16", shape=(footage.CELLS,), derived=METHOD)
PEAKS = Signal(
    name="thumbnail_peaks", dtype="float32", shape=(footage.PEAKS, footage.CELLS), derived=METHOD, per_episode=True
)


@dataclass(frozen=True)
class Embedding(Derivation):
    settings: Similarity

    def camera(self, layout: Layout) -> Camera | None:
        """The named one, or else the first that is not on a wrist."""
        cameras = sorted(layout.colour_cameras, key=lambda camera: ("wrist" in camera.name, camera.key))
        return next((camera for camera in cameras if self.settings.camera in (None, camera.name, camera.key)), None)

    def signal(self, width: int) -> Signal:
        method = digest(METHOD, self.settings.model, self.settings.frames, self.settings.camera)
        return Signal(name=EMBEDDING, dtype="float32", shape=(width,), derived=method, per_episode=True)

    def version(self, episode: StoredEpisode) -> str:
        camera = self.camera(episode.streams)
        return digest(
            METHOD, self.settings.model, self.settings.frames, self.settings.camera, camera and camera.recorded_order
        )

    def outputs(self, layout: Layout, vectors: bool) -> dict[Column, list[Column]]:
        if (camera := self.camera(layout)) is None:
            return {}
        # A list column's type is the same at any width.
        made = (columns.signal(signal, vectors) for signal in (self.signal(1), THUMBNAILS, PEAKS))
        return {column: [columns.picture(camera), columns.link(camera)] for column in made}

    def definition(self, layout: Layout) -> dict[str, Any]:
        return self.settings.model_dump() | {"camera": (camera := self.camera(layout)) and camera.name}

    def set_up(self) -> Callable[[Array], Array]:
        return load_model(self.settings.model, self.gpu)

    def compute(self, episode: StoredEpisode, workspace: Workspace) -> Output:
        if (camera := self.camera(episode.streams)) is None:
            return Output({})
        pictures = PictureSequence(workspace.pictures, workspace.group.clip(episode, camera))
        try:
            small = pictures.resized(*footage.DECODED_SIZE).decodable()
            if not (thumbnails := {frame: footage.thumbnail(rgb) for frame, rgb in small}):
                return Output({})
            sound, count = np.array(list(thumbnails)), self.settings.frames
            shown = pictures[np.unique(sound[((np.arange(count) + 0.5) * len(sound) / count).astype(int)])]
        except DamagedPicture as error:
            raise Postponed("Its pictures could not be read.") from error
        embedding = _unit(_unit(workspace.prepared(shown)).mean(axis=0, keepdims=True))
        # A frame with no sound picture repeats the one before.
        latest = np.maximum(sound.searchsorted(np.arange(episode.frame_count), "right") - 1, 0)
        by_frame = np.array(list(thumbnails.values()))[latest]
        values = stored_values(THUMBNAILS, by_frame, episode.frame_count)
        values |= stored_values(PEAKS, footage.peaks(by_frame)[None], episode.frame_count)
        signal = self.signal(embedding.shape[1])
        return Output(values | stored_values(signal, embedding, episode.frame_count), Result(signal=signal).text)


def embedding_of(build: BuildContext) -> Embedding | None:
    if (settings := build.dataset_settings.similarity) is None:
        return None
    embedding, layouts = Embedding(EMBEDDING, settings, gpu=settings.gpu), layouts_of(build.stored_episodes())
    if any(layout.signal(EMBEDDING) for layout in layouts):
        raise RobomindError(f"The sources have a signal named {EMBEDDING}. Add it to `ignore`, or remove `similarity`.")
    if layouts and not any(map(embedding.camera, layouts)):
        names = sorted({camera.name for layout in layouts for camera in layout.colour_cameras})
        raise unknown("similarity.camera", settings.camera or "any", names)
    return embedding


def load_model(name: str, gpu: bool) -> Callable[[Array], Array]:
    """A function from RGB pictures to a vector for each. A model's own code and pickles are never run."""
    torch, transformers = require("torch", "similar"), require("transformers", "similar")
    if gpu and not torch.cuda.is_available():
        raise RobomindError("similarity.gpu is set, and torch finds no GPU. Remove the setting to use the CPU.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        whole = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
        )
    except (OSError, ValueError, ImportError) as error:
        raise RobomindError(
            f"The model {name} cannot be loaded: {' '.join(str(error).split())} Set similarity.model to an image model "
            "with safetensors weights: its name on the Hugging Face Hub, or a folder that holds it."
        ) from None
    model: Any = getattr(whole, "vision_model", whole).eval().to("cuda" if gpu else "cpu")

    def embed(pictures: Array) -> Array:
        prepared = processor(images=list(pictures), input_data_format="channels_last", return_tensors="pt")
        with torch.inference_mode():
            last = model(prepared["pixel_values"].to("cuda" if gpu else "cpu")).last_hidden_state
        # A transformer gives (pictures, tokens, width), and a convolutional network (pictures, width, rows, columns).
        return np.asarray(last.mean(1 if last.ndim == 3 else (2, 3)).cpu().numpy())

    return embed


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))
