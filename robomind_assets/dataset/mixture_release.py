"""One release of a mixture, as far as it can be read without torch."""

import json
import os
from functools import cached_property

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.dataset.spaces.action_space import ActionSpace, save_spaces
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import ACTION
from robomind_assets.model.records import MixtureRow
from robomind_assets.settings.mixture import MixtureSettings


class MixtureRelease:
    """It names a release of each of its datasets, and never changes."""

    def __init__(
        self, warehouse: str, name: str, release: str | None = None, storage_options: storage.Options = None
    ) -> None:
        from robomind_assets.lake.database import Database

        rows = {row.name: row for row in Database(warehouse, name).rows(MixtureRow) if not row.dropped}
        if not rows:
            raise RobomindError(f"{warehouse} holds no release of the mixture {name}. Run `robomind build`.")
        if release is not None and release not in rows:
            raise unknown("release", release, rows, f"These are the releases of the mixture {name}.")
        self.warehouse, self.name = warehouse, name
        self.release, self._names = release or list(rows)[-1], list(rows)
        self.record = rows[self.release]
        self.options_by_dataset: dict[str, storage.Options] = dict.fromkeys(self.members, storage_options)

    def __repr__(self) -> str:
        members = ", ".join(f"{dataset} {release}" for dataset, release in self.members.items())
        return f"<mixture {self.name} {self.release}: {members}>"

    def releases(self) -> list[str]:
        """The names of this mixture's releases, oldest first."""
        return list(self._names)

    @property
    def members(self) -> dict[str, str]:
        """Each dataset's release, in the order of `dataset_index`."""
        return {member["dataset"]: member["release"] for member in self.record.members}

    def summary(self) -> pa.Table:
        """A row for each dataset: its release, its train episodes and samples, its `share` of an epoch, and the
        `action_slots` and `cameras` that it fills.
        """
        members, settings = self.record.members, self.settings
        power = 1 if settings.power is None else settings.power
        weights = np.array(settings.weights or [member["samples"] ** power for member in members], float)
        slots = [np.array(space.names[ACTION])[space.mask(ACTION)].tolist() for space in self.action_spaces]
        return pa.table(
            {
                "dataset": [member["dataset"] for member in members],
                "release": [member["release"] for member in members],
                "episodes": [member["episodes"] for member in members],
                "samples": [member["samples"] for member in members],
                "share": weights / weights.sum(),
                "action_slots": slots,
                "cameras": [member["cameras"] for member in members],
            }
        )

    @cached_property
    def settings(self) -> MixtureSettings:
        return MixtureSettings.model_validate_json(self.record.settings)

    @property
    def action_spaces(self) -> list[ActionSpace]:
        """By `dataset_index`, for chunks of the mixture's `horizon`."""
        return [ActionSpace.from_json(json.loads(member["action_space"])) for member in self.record.members]

    def save_action_spaces(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `rm.ActionSpace.load(path, dataset)` reads."""
        save_spaces(path, self.action_spaces)

    @cached_property
    def sources(self) -> list[Release]:
        """The members, with the statistics that were published, so that no reader computes them again."""
        releases = []
        for member in self.record.members:
            release = Release(self.warehouse, member["dataset"], member["release"])
            if release.record.digest != member["digest"]:
                raise RobomindError(
                    f"{release.dataset} {release.name} in {self.warehouse} holds other data than when {self.name} "
                    f"{self.release} was published. Use the original warehouse, or run `robomind build`."
                )
            release.adopt(json.loads(member["statistics"]))
            releases.append(release)
        return releases
