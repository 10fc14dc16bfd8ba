"""Reading sources as a build does, without a warehouse."""

from dataclasses import replace
from types import SimpleNamespace

from robomind_assets import formats
from robomind_assets.media import pictures
from robomind_assets.model.errors import BadEpisode
from robomind_assets.settings import DatasetSettings, Settings
from tests.inputs import read_code


def read_all(folder, **keys):
    """By key, each episode under a folder, or the reason for its rejection."""
    own = DatasetSettings(path=str(folder), **keys)
    found = {}
    for raw in formats.raw_files(Settings(datasets={"test": own}), "test"):
        try:
            found[raw.episode_key.partition("/")[2]] = _read(raw, own)
        except BadEpisode as error:
            found[raw.episode_key.partition("/")[2]] = str(error)
    return found


def read_one(folder, **keys):
    (episode,) = read_all(folder, **keys).values()
    return episode


def _read(raw, own):
    source = formats.source(raw.format)
    source.check([raw], None, own)
    found = source.interpret(source.describe(raw, own), own)
    raw = replace(raw, signals_digest=found.signals_digest, source_success=found.success)
    with source.read(raw, found.layout, found.frame_count, own) as episode:
        cameras = {camera.name: camera for camera in found.layout.cameras}
        payloads = {name: [bytes(p.data) for p in episode.pictures[c.key].payloads] for name, c in cameras.items()}
    canonical = found.layout.recipe.apply(episode.signals)
    return SimpleNamespace(
        **vars(found),
        labels=source.labeller(own)(raw),
        signals=episode.signals,
        arrays=episode.arrays,
        state=canonical["observation.state"],
        action=canonical["action"],
        payloads=payloads,
        pixels=lambda name: [pictures.decode(data, cameras[name]) for data in payloads[name]],
    )


def shown_codes(pictures):
    """The bar codes of pictures whose channels come last."""
    return [read_code(picture.transpose(2, 0, 1)) for picture in pictures]
