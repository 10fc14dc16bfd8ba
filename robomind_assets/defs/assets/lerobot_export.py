"""The asset that writes a release as a LeRobot dataset."""

from functools import partial

import dagster as dg
from pydantic import Field

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.execution.context import BuildContext
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.pipeline.lerobot_export import Exported, export_lerobot


class ExportConfig(dg.Config):
    to: str | None = Field(None, description="A local folder. Default: lerobot_export/DATASET in the warehouse.")
    release: str | None = Field(None, description="Default: the latest.")
    images: bool = Field(False, description="Write lossless images instead of video.")
    codec: str = Field("av1", description="av1 or h264.")
    crf: int = Field(30, description="Video quality, from 1 (best) to 51.")
    cameras: list[str] | None = Field(None, description="Default: the release's default cameras.")
    depth: bool = Field(False, description="Add the cameras' depth.")
    signals: list[str] = Field([], description="Source signals to add to state and action.")
    image_size: str | None = Field(None, description="HEIGHTxWIDTH. Default: each camera's usual size.")


@dataset_asset(deps=["release"], kind="parquet", config=ExportConfig, on_request=True)
def lerobot_export(context: dg.AssetExecutionContext, robomind: Robomind, config: ExportConfig) -> metadata.Result:
    """One row is one frame of a standard LeRobot v3 dataset: the release's default episodes, in true colour.

    "Materialize all" leaves it out: select it alone.
    """
    exported = robomind.stage(context, partial(_export, config), lock=False)
    return dg.MaterializeResult(
        metadata={
            "dagster/row_count": exported.frames,
            "dagster/uri": exported.path,
            "path": dg.MetadataValue.path(exported.path),
            "release": exported.release,
            "new": exported.new,
            "episodes": exported.episodes,
            "fps": float(exported.fps),
            "fps_assumed": exported.fps_assumed,
            "size_bytes": exported.size_bytes,
        },
        data_version=dg.DataVersion(exported.version),
    )


def _export(config: ExportConfig, run: BuildContext) -> Exported:
    encoding = None if config.images else Encoding(config.codec, config.crf)
    return export_lerobot(run, encoding, **config.model_dump(exclude={"images", "codec", "crf"}))
