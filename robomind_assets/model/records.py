"""The rows of every table but `frames`. Each class is its table's schema; annotations become column comments.

A record can gain a field: add it last, with the default that rows written before it should have.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, TypedDict

from robomind_assets.model.layout import Layout

# The kinds of finding, by the asset check that reports them.
FINDING_FAMILIES = {
    "signals_sound": ("stuck_signal", "jump", "action_far_from_state", "inert_gripper", "gripper_scale"),
    "pictures_sound": ("frozen_picture", "black_picture", "undecodable_picture"),
    "timing_sound": (
        "timestamp_gap",
        "timestamp_reversal",
        "timestamp_stuck",
        "idle_head",
        "idle_tail",
        "outlying_length",
    ),
    "no_duplicates": ("duplicate", "near_duplicate", "split_leak"),
    "instructions_present": ("missing_instruction",),
}
FINDING_KINDS = tuple(kind for kinds in FINDING_FAMILIES.values() for kind in kinds)

# Names of derivations in the ledger. A rendition's goes on with its size.
CANONICAL_ACTIONS, RENDITION = "canonical_actions", "rendition "
EMBEDDING, NEAR_DUPLICATE = "embedding", "near_duplicate"


class Step(TypedDict):
    """An annotated part of an episode, as published: both ends included, possibly overlapping or reversed."""

    description: str
    start_frame: int
    end_frame: int


class Finding(TypedDict):
    """Something suspect in an episode. Both ends are included; `severity`, from 0 to 1, ranks episodes."""

    kind: str
    stream: str | None
    start_frame: int
    end_frame: int
    value: float
    severity: float
    message: str


class DerivedState(TypedDict):
    """What came of one version of one derivation for one episode. With `retry`, the failure may pass."""

    name: str
    version: str
    result: str
    failure: str | None
    retry: bool


class Record:
    table: ClassVar[str]


@dataclass(frozen=True)
class RawFile(Record):
    """One row is the source of one episode, with what it said of itself when it was last opened."""

    table = "raw_files"
    episode_key: Annotated[str, "The name that the episode first had. It stays when the source moves"]
    format: Annotated[str, "Such as hdf5, lerobot or ros"]
    path: Annotated[str, "Where the source was last seen"]
    size_bytes: int
    fingerprint: Annotated[str, "Changes when the source does"]
    detail: Annotated[str, "What else the format needs to find the episode, as JSON"] = ""
    present: Annotated[bool, "Whether the last build found the source"] = True
    name: Annotated[str, "What the source is called now, in the form of a key"] = ""
    reader_version: Annotated[str, "Of the settings under which it was opened"] = ""
    rejection: Annotated[str | None, "Why it cannot be read"] = None
    frame_count: int = 0
    source_layout: Annotated[str, "Its streams and cameras before settings are applied, as JSON"] = ""
    source_instruction: str | None = None
    source_fps: float | None = None
    signals_digest: Annotated[str, "Finds the recording again when its file moves"] = ""
    content_digest: Annotated[str, "Of signals and pictures, if the file had to be told from another"] = ""
    duplicate_of: Annotated[str | None, "The episode that this file is a second copy of. It is not stored"] = None
    source_success: Annotated[bool, "False if the source itself says that the episode failed"] = True
    archive: Annotated[str, "The archive that it lies in, or its first part. `path` is where it would unpack to"] = ""
    packed_labels: Annotated[str, "What sidecars in that archive say of it, as JSON"] = ""


@dataclass(frozen=True)
class SettingsRow(Record):
    """The one row holds the settings that the dataset was last built with."""

    table = "settings"
    settings: Annotated[str, "Its table in robomind.toml, as JSON, without storage_options"]
    file: Annotated[str | None, "The file that it came from"]
    link: Annotated[bool, "Whether new episodes are linked or copied"]
    folders: Annotated[list[str], "The data folders that its sources were found in"]
    inferred: Annotated[bool, "Whether it was worked out from tables that were built before settings were stored"]
    compact: Annotated[bool, "Whether colour pictures are stored as video"] = False


@dataclass(frozen=True)
class StoredLabels(Record):
    """The one row holds the `labels` sheet that the dataset was last released with."""

    table = "labels"
    sheet: Annotated[str, "Its path, columns and rows, as JSON"]


@dataclass(frozen=True)
class EpisodeRow(Record):
    """One row is one episode as its source describes it, accepted or not."""

    table = "episodes"
    episode_key: str
    episode_index: Annotated[int | None, "Given when first accepted, and never changed or reused"] = None
    task: str = ""
    instruction: Annotated[str | None, "From the file, else the sidecar"] = None
    description: Annotated[str | None, "The task's description file"] = None
    split: str = "train"
    success: bool = True
    failure_reason: str | None = None
    frame_count: int = 0
    fps: float = 0.0
    steps: Annotated[list[Step], "Step annotations, by RoboMIND's annotators"] = field(default_factory=list)
    rejection: Annotated[str | None, "Why the episode cannot be used"] = None
    pruned: Annotated[bool, "The row remains only to reserve its index"] = False
    layout: Annotated[str, "Streams, cameras with their colour order, and the action recipe, as JSON"] = ""
    fingerprint: Annotated[str, "Of the source when it was described"] = ""
    reader_version: Annotated[str, "Of the settings under which version 0.1 described it"] = ""
    source_layout: Annotated[str, "The layout before settings were applied"] = ""
    source_instruction: str | None = None
    source_fps: float | None = None
    signals_digest: Annotated[str, "Finds the recording again when its file moves"] = ""
    split_by_hash: Annotated[bool | None, "Whether validation_fraction decides its split"] = None
    source_fault: Annotated[str | None, "Why its present source is refused, while the stored copy stays in use"] = None
    stored_description: Annotated[str, "That of the stored copy, as JSON, while a replacement is not yet stored"] = ""

    @property
    def accepted(self) -> bool:
        return self.rejection is None and not self.pruned

    @property
    def streams(self) -> Layout:
        return Layout.parse(self.layout)


@dataclass(frozen=True)
class LedgerRow(Record):
    """One row says which rows of `frames` hold one episode, and what has been derived for them."""

    table = "frame_ledger"
    episode_key: str
    fingerprint: Annotated[str, "Of the source when it was read"]
    storage_version: Annotated[str, "Of the layout that was stored"]
    first_row_id: int = -1
    frame_count: int = 0
    digest: Annotated[str, "Of the signals and the pictures' checksums"] = ""
    link: Annotated[bool, "Whether it was stored in link mode"] = False
    linked_path: Annotated[str | None, "The source that its pictures point into"] = None
    rejection: Annotated[str | None, "Why no frames are stored"] = None
    recipe_version: Annotated[str | None, "Written by version 0.1 only; see `derived`"] = None
    recipe_rejection: Annotated[str | None, "Written by version 0.1 only"] = None
    renditions: Annotated[list[str], "Written by version 0.1 only"] = field(default_factory=list)
    damaged: Annotated[bool, "`robomind verify` asks for the episode to be stored again"] = False
    refusal: Annotated[str | None, "Why a changed source could not replace these frames"] = None
    refused: Annotated[str, "Of that source and its settings; empty if it is to be tried again"] = ""
    unrendered: Annotated[list[str], "Written by version 0.1 only"] = field(default_factory=list)
    derived: Annotated[list[DerivedState], "The version of each derived column"] = field(default_factory=list)
    compaction: Annotated[str, "How its pictures were compacted, as JSON; empty if they are exact"] = ""
    originals: Annotated[str, "What was measured of the pictures as they were compacted, as JSON"] = ""

    def __post_init__(self) -> None:
        """Version 0.1 had fields of their own for actions and renditions. What they say moves to `derived`."""
        if self.recipe_version or self.renditions:
            old = [(CANONICAL_ACTIONS, self.recipe_version or "", self.recipe_rejection)]
            old += [(RENDITION + version.split()[0], version, None) for version in self.renditions]
            derived = [DerivedState(name=n, version=v, result="", failure=f, retry=False) for n, v, f in old]
            vars(self).update(derived=derived, recipe_version=None, recipe_rejection=None, renditions=[], unrendered=[])

    def state_of(self, name: str) -> DerivedState | None:
        return next((state for state in self.derived if state["name"] == name), None)

    def with_state(self, new: DerivedState) -> LedgerRow:
        states = {state["name"]: state for state in (*self.derived, new)}
        return replace(self, derived=[states[name] for name in sorted(states)])

    @property
    def rendition_versions(self) -> list[str]:
        made = (state for state in self.derived if state["failure"] is None)
        return sorted(state["version"] for state in made if state["name"].startswith(RENDITION))

    @property
    def stored(self) -> bool:
        return self.rejection is None


class Span(TypedDict):
    """Frames that may become a finding. `component` counts through the state and then the action."""

    kind: str
    stream: str
    component: int
    start_frame: int
    end_frame: int
    value: float


class FarSpan(Span):
    """Frames at which a joint is far from its action. A lag of `delay` frames would explain them."""

    delay: int


@dataclass(frozen=True)
class Measurement(Record):
    """One row is what the quality checks measured in one episode, before it is compared with the others."""

    table = "quality_measurements"
    episode_key: str
    signals_version: Annotated[str, "Of the frames, recipe, method and thresholds behind the signal columns"] = ""
    travel: Annotated[list[float], "Largest less smallest value of each component"] = field(default_factory=list)
    reach: Annotated[list[float], "Largest absolute value of each component"] = field(default_factory=list)
    strokes: Annotated[list[int], "The gripper components that visibly open or close"] = field(default_factory=list)
    astray: Annotated[list[int], "The state's joints that follow no action"] = field(default_factory=list)
    signal_travel: Annotated[list[float], "The largest travel in each arm signal"] = field(default_factory=list)
    signal_reach: Annotated[list[float], "The largest reach in each arm signal"] = field(default_factory=list)
    signal_spans: list[Span] = field(default_factory=list)
    motion_digest: Annotated[str, "Of the state and action; empty if they never change"] = ""
    pictures_version: Annotated[str, "The same for the picture columns; empty until they can be read"] = ""
    picture_spans: list[Span] = field(default_factory=list)
    pictures_digest: Annotated[str, "Of the colour pictures' checksums"] = ""
    lags: Annotated[list[int], "Frames by which each component follows its action, or -1"] = field(default_factory=list)
    far_spans: list[FarSpan] = field(default_factory=list)


@dataclass(frozen=True)
class QualityRow(Record):
    """One row holds the findings of one episode."""

    table = "episode_quality"
    episode_key: str
    findings: list[Finding]


@dataclass(frozen=True)
class StatisticsRow(Record):
    """One row describes one feature over the default train episodes, with a value per component."""

    table = "train_statistics"
    feature: str
    version: Annotated[str, "Of the method and of the frames that it covers"]
    count: Annotated[int, "Frames"]
    min: list[float]
    max: list[float]
    mean: list[float]
    std: Annotated[list[float], "Of the population, with no floor"]
    q01: list[float]
    q10: list[float]
    q50: list[float]
    q90: list[float]
    q99: list[float]


@dataclass(frozen=True)
class ReleasedEpisode(Record):
    """One row is one complete episode of a release, after curation."""

    table = "release_episodes"
    episode_key: str
    episode_index: int
    task: str
    instruction: str | None
    description: str | None
    split: str
    success: bool
    failure_reason: str | None
    frame_count: Annotated[int, "Frames stored"]
    start_frame: Annotated[int, "The first frame kept after trimming"]
    stop_frame: Annotated[int, "One past the last frame kept"]
    fps: float
    robot: str
    cameras: Annotated[list[str], "Its colour cameras"]
    steps: Annotated[list[Step], "Step annotations, by RoboMIND's annotators"]
    findings: list[Finding]
    excluded: Annotated[str | None, "The rule that excludes it"]
    default: Annotated[bool, "Successful, not excluded, and with every default camera"]
    layout: str
    first_row_id: int
    digest: str
    linked_path: str | None
    renditions: Annotated[list[str], "Sizes stored, as HEIGHTxWIDTH"]
    other_instructions: Annotated[list[str], "Further wordings of the instruction"] = field(default_factory=list)
    own_columns: Annotated[str, "The user's own values for the episode by column name, as JSON"] = ""
    compact_settings: Annotated[str, "Those that its pictures were compacted with, as JSON; empty if exact"] = ""
    compact_psnr: Annotated[float | None, "Of a sample of its compact colour against the originals, in dB"] = None

    @property
    def streams(self) -> Layout:
        return Layout.parse(self.layout)


@dataclass(frozen=True)
class RejectedEpisode(Record):
    """One row is one episode that a release leaves out because its source is bad."""

    table = "rejected"
    episode_key: str
    reason: str


class TableSnapshot(TypedDict):
    table: str
    snapshot_id: int


class CameraSize(TypedDict):
    key: str
    height: int
    width: int


@dataclass(frozen=True)
class ReleaseRow(Record):
    """One row is one release: a tag across the dataset's tables."""

    table = "releases"
    name: str
    created_at: Annotated[str, "ISO 8601, UTC"]
    digest: Annotated[str, "Of everything that readers of the release see"]
    episode_count: int
    frame_count: int
    rejected_count: int
    cameras: Annotated[list[CameraSize], "The default cameras, at their commonest size"]
    statistics_version: str
    rules: Annotated[str, "The curation rules, as JSON"]
    snapshots: list[TableSnapshot]
    dropped: Annotated[bool, "The row remains only to reserve its name"] = False


class Ratio(TypedDict):
    """One metric: each round's value, and Paimon's advantage over the rounds. Above 1, Paimon is better."""

    metric: str
    hdf5: list[float]
    paimon: list[float]
    median: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class BenchmarkRow(Record):
    """One row is one paired benchmark of a release against its HDF5 files."""

    table = "benchmarks"
    created_at: Annotated[str, "ISO 8601, UTC"]
    release: str
    experiment: Annotated[str, "A digest of the whole experiment"]
    config: Annotated[str, "Its settings, as JSON"]
    environment: Annotated[str, "CPU, threads, versions and revision, as JSON"]
    parity: Annotated[bool, "Whether every run agreed"]
    differences: Annotated[list[str], "Where they did not"]
    losses: list[float]
    validation_loss: float | None
    ratios: Annotated[list[Ratio], "Each round's values and Paimon's advantage; empty without parity"]


@dataclass(frozen=True)
class Pin(Record):
    """One row keeps `robomind gc` from dropping one release."""

    table = "pins"
    release: str
    holder: Annotated[str, "Who needs it: a mixture's release, or whatever name the user gave"]


class MixtureMember(TypedDict):
    """One dataset of a mixture. The counts are of its train split, and the last two fields are JSON."""

    dataset: str
    release: str
    digest: str
    cameras: list[str]
    episodes: int
    samples: int
    action_space: str
    statistics: str


@dataclass(frozen=True)
class MixtureRow(Record):
    """One row is one release of a mixture. It is the only table in the mixture's database."""

    table = "mixture_releases"
    name: str
    created_at: Annotated[str, "ISO 8601, UTC"]
    digest: Annotated[str, "Of its settings and its members' releases"]
    settings: Annotated[str, "Its table in robomind.toml, as JSON"]
    members: list[MixtureMember]
    dropped: Annotated[bool, "The row remains only to reserve its name"] = False


RECORDS: tuple[type[Record], ...] = (
    RawFile,
    SettingsRow,
    StoredLabels,
    EpisodeRow,
    LedgerRow,
    Measurement,
    QualityRow,
    StatisticsRow,
    ReleasedEpisode,
    RejectedEpisode,
    ReleaseRow,
    BenchmarkRow,
    Pin,
    MixtureRow,
)
