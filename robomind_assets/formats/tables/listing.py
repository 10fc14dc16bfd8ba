"""The episodes of a table, as of its latest snapshot."""

from collections.abc import Iterator, Sequence

from robomind_assets import storage
from robomind_assets.formats.arrays.errors import blaming_source
from robomind_assets.formats.arrays.listing import Detail, raw_file
from robomind_assets.formats.tables.companions import Companions
from robomind_assets.lake.paimon import ROW_ID
from robomind_assets.lake.paimon.foreign import Bounds, ForeignTable
from robomind_assets.model.errors import BadEpisode, unknown
from robomind_assets.model.layout import Frozen, digest
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

# Changes when the same rows would be read differently, so that the next build reads them again.
METHOD = "tables@2"


class Part(Frozen):
    """Which rows an episode is, and what the tables beside them say of it."""

    snapshot_id: int
    episode: int | str
    bounds: Bounds
    instruction: str | None


def key_columns(names: Sequence[str], settings: DatasetSettings) -> tuple[str, str]:
    """The column that tells episodes apart, and the one that orders an episode's rows."""
    columns = {
        "episode_column": settings.episode_column or "episode_index",
        "order_column": settings.order_column or "frame_index",
    }
    for key, column in columns.items():
        if column not in names:
            raise unknown("column", column, names, f"Set `{key}` in robomind.toml.")
    return columns["episode_column"], columns["order_column"]


def list_episodes(path: str, settings: DatasetSettings) -> Iterator[RawFile]:
    name = path.rpartition("/")[2]
    try:
        with blaming_source():
            yield from list(_episodes(path, name, settings))
    except BadEpisode as error:
        yield raw_file(f"{name}/table", "tables", path, 0, digest(str(error)), Detail(problem=str(error)))


def _episodes(path: str, name: str, settings: DatasetSettings) -> Iterator[RawFile]:
    if storage.is_remote(path) and not storage.is_s3(path):
        raise BadEpisode("A Paimon table is read only from a disk or from S3. Copy it to either.")
    table = ForeignTable(path)
    keys = key_columns(table.schema.names, settings)
    if (snapshot := table.latest()) is None:
        return
    bounded = ROW_ID if table.has_row_ids else keys[0]
    rows = table.read(snapshot.id, [keys[0], bounded])
    values = rows[keys[0]]
    if values.null_count:
        raise BadEpisode(f"{values.null_count:,} rows have no {keys[0]}. Delete them, or give each its episode.")
    companions = Companions.of(path)
    size = sum(file.size or 0 for file in storage.infos(list(storage.list_files(path))))
    for group in rows.group_by(keys[0]).aggregate([(bounded, "min"), (bounded, "max"), ([], "count_all")]).to_pylist():
        episode, bounds = group[keys[0]], (bounded, group[f"{bounded}_min"], group[f"{bounded}_max"])
        part = Part(
            snapshot_id=snapshot.id, episode=episode, bounds=bounds, instruction=companions.instruction(episode)
        )
        detail = Detail(
            part=part.model_dump_json(), files=(), split=companions.split(episode), success=companions.success(episode)
        )
        version = digest(snapshot.id, snapshot.delta_manifest_list, keys, part.instruction, METHOD)
        yield raw_file(f"{name}/{episode}", "tables", path, size * group["count_all"] // len(values), version, detail)
