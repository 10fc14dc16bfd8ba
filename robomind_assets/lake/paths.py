"""Where things lie in a warehouse. Nothing here loads pypaimon, so that opening a release stays quick."""

import re
from collections.abc import Sequence

from robomind_assets import storage
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.records import MixtureRow, ReleaseRow

DATABASE_SUFFIX = ".db"


def dataset_folder(warehouse: str, dataset: str) -> str:
    return f"{warehouse}/{dataset}{DATABASE_SUFFIX}"


def dataset_names(warehouse: str) -> list[str]:
    """The datasets that have tables of ours. Other Paimon databases may share the warehouse."""
    return [name for name in _databases(warehouse) if storage.exists(f"{dataset_folder(warehouse, name)}/raw_files")]


def mixture_names(warehouse: str) -> list[str]:
    return [name for name in _databases(warehouse) if is_mixture(warehouse, name)]


def _databases(warehouse: str) -> list[str]:
    folders = storage.children(warehouse)
    return [name.removesuffix(DATABASE_SUFFIX) for name in folders if name.endswith(DATABASE_SUFFIX)]


def is_mixture(warehouse: str, name: str | None) -> bool:
    return name is not None and storage.exists(f"{dataset_folder(warehouse, name)}/{MixtureRow.table}")


def built_datasets(warehouse: str, named: Sequence[str] = ()) -> list[str]:
    """The named datasets, or else all. It is an error if one is not there, or none is."""
    if not (known := dataset_names(warehouse)):
        raise _no_warehouse(warehouse)
    for name in named:
        if name not in known and is_mixture(warehouse, name):
            raise RobomindError(f"{name} is a mixture, and this takes a dataset. Name one of: {', '.join(known)}.")
        if name not in known:
            raise unknown("dataset", name, known)
    return list(dict.fromkeys(named)) or known


def refuse_dataset_folder(warehouse: str) -> None:
    """A build would put a second copy of a dataset among its tables."""
    if (
        warehouse.endswith(DATABASE_SUFFIX)
        and storage.exists(f"{warehouse}/raw_files")
        and not dataset_names(warehouse)
    ):
        raise RobomindError(f"{warehouse} is one dataset's folder. The warehouse is {warehouse.rpartition('/')[0]}.")


def _no_warehouse(warehouse: str) -> RobomindError:
    refuse_dataset_folder(warehouse)
    if dataset_names(inside := f"{warehouse}/warehouse"):
        return RobomindError(f"{warehouse} holds no dataset. Did you mean {inside}?")
    problem = "holds no dataset" if storage.exists(warehouse) else "does not exist"
    return RobomindError(
        f"The warehouse {warehouse} {problem}. Name another, change to the folder where you built yours, or run "
        "`robomind build` to make it."
    )


def only_dataset(warehouse: str) -> str:
    names = built_datasets(warehouse)
    if len(names) > 1:
        mixtures = ", ".join(mixture_names(warehouse))
        also = f" For training, it also holds these mixtures: {mixtures}." if mixtures else ""
        raise RobomindError(f"{warehouse} holds several datasets. Name one of: {', '.join(names)}.{also}")
    return names[0]


def release_tag(warehouse: str, dataset: str, release: str) -> str:
    """The tag on the `releases` table. It is written last: a release exists once it does."""
    return f"{dataset_folder(warehouse, dataset)}/{ReleaseRow.table}/tag/tag-{release}"


def release_names(warehouse: str, dataset: str) -> list[str]:
    """The published releases, oldest first."""
    tags = storage.children(release_tag(warehouse, dataset, "").rpartition("/")[0])
    return [f"v{number}" for number in sorted(int(tag[5:]) for tag in tags if re.fullmatch(r"tag-v\d+", tag))]
