"""The asset that writes a release as a LeRobot dataset."""

from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.execution.context import BuildContext
from robomind_assets.formats.lerobot.trainers import Trainer
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.pipeline.lerobot_export import Exported, export_lerobot


class ExportConfig(dg.Config):
    to: str | None = Field(None, description="A local folder. Default: lerobot_export/DATASET in the warehouse.")
    release: str | None = Field(None, description="Default: the latest.")
    trainer: str = Field("lerobot", description="lerobot, openpi or groot: whose own files to add.")
    format: str | None = Field(None, description="v3 or v2.1. Default: the one that the trainer reads.")
    horizon: int | None = Field(None, description="Actions in a chunk. Default: 50 for openpi, 16 for groot.")
    actions: str | None = Field(None, description="What openpi or groot trains on: relative (default) or absolute.")
    split: str = Field("train", description="train, val or all.")
    where: str | None = Field(None, description="An SQL condition on the episodes.")
    fraction: float = Field(1, description="The share of the episodes to take.")
    images: bool = Field(False, description="Write lossless images instead of video.")
    codec: str | None = Field(None, description="av1 or h264. Default: that of stored video, else av1; h264 for groot.")
    crf: int | None = Field(None, description="Quality, from 1 (best) to 51. Default: copy stored video, else 30.")
    cameras: list[str] | None = Field(None, description="Default: the release's default cameras.")
    depth: bool = Field(False, description="Add the cameras' depth.")
    signals: list[str] = Field([], description="Source signals to add to state and action.")
    image_size: str | None = Field(None, description="HEIGHTxWIDTH. Default: each camera's usual size.")
    fit: str | None = Field(None, description="stretch, pad or crop.")


@dataset_asset(deps=["release"], kind="parquet", config=ExportConfig, on_request=True)
def lerobot_export(context: dg.AssetExecutionContext, robomind: Robomind, config: ExportConfig) -> metadata.Result:
    """One row is one frame of a standard LeRobot dataset: the release's default episodes, in true colour.

    "Materialize all" leaves it out: select it alone.
    """
    exported = robomind.stage(context, partial(_export, config), lock=False)
    shown: dict[str, Any] = {
        "dagster/row_count": exported.frames,
        "dagster/uri": exported.path,
        "path": dg.MetadataValue.path(exported.path),
        "release": exported.release,
        "new": exported.new,
        "episodes": exported.episodes,
        "fps": float(exported.fps),
        "fps_assumed": exported.fps_assumed,
        "size_bytes": exported.size_bytes,
    }
    if exported.usage:
        shown["usage"] = dg.MetadataValue.md(f"```\n{exported.usage}\n```")
    return dg.MaterializeResult(metadata=shown, data_version=dg.DataVersion(exported.version))


def _export(config: ExportConfig, run: BuildContext) -> Exported:
    trainer = Trainer.chosen(config.trainer, config.horizon, config.actions)
    # GR00T's usual decoder has no AV1.
    codec = config.codec or ("h264" if config.trainer == "groot" else None)
    encoding = None if config.images else Encoding.asked_for(codec, config.crf)
    options = config.model_dump(exclude={"images", "codec", "crf", "trainer", "horizon", "actions"})
    return export_lerobot(run, encoding, trainer=trainer, **options)
