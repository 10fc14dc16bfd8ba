"""Walking an HDF5 file's tree through its soft and external links."""

from dataclasses import dataclass, field

import h5py

from robomind_assets.model.errors import BadEpisode, UnreadableEpisode

MAX_LINKS = 10_000
# HDF5's own limit on a chain of soft links.
MAX_HOPS = 16


@dataclass
class Tree:
    """`aliases` are the datasets that are reached through a linked group. `broken` links lead nowhere."""

    datasets: dict[str, h5py.Dataset] = field(default_factory=dict)
    aliases: set[str] = field(default_factory=set)
    broken: dict[str, BadEpisode] = field(default_factory=dict)


def walk(h5: h5py.File, remote: bool, root: str = "/") -> Tree:
    """The tree's paths start inside the group `root`."""
    if not isinstance(top := follow(h5, root, remote), h5py.Group):
        raise BadEpisode(f"{root} is not a group. Rename or delete it.")
    tree, seen, links = Tree(), {top.id}, 0
    waiting: list[tuple[str, h5py.Group, str, tuple[h5py.Group, ...], bool]] = []

    def enter(prefix: str, group: h5py.Group, above: tuple[h5py.Group, ...], linked: bool) -> None:
        nonlocal links
        if (links := links + len(group)) > MAX_LINKS:
            raise BadEpisode(f"The file has more than {MAX_LINKS:,} datasets. Write one episode to a file.")
        names = sorted((name for name in group if isinstance(name, str)), reverse=True)
        waiting.extend((prefix + name, group, name, (*above, group), linked) for name in names)

    enter("", top, (), False)
    while waiting:
        path, group, name, above, linked = waiting.pop()
        is_hard = group.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD
        try:
            node = group.get(name) if is_hard else follow(h5, f"{root}/{path}".lstrip("/"), remote)
        except BadEpisode as error:
            tree.broken[path] = error
            continue
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            tree.datasets[path] = node
            if linked:
                tree.aliases.add(path)
        elif isinstance(node, h5py.Group) and node not in above:
            linked = linked or not is_hard or node.id in seen
            if not linked:
                seen.add(node.id)
            enter(f"{path}/", node, above, linked)
    return tree


def follow(h5: h5py.File, path: str, remote: bool) -> h5py.HLObject | None:
    """What is at a path, or None. Raises `BadEpisode` if a link on the way leads nowhere.

    Links are followed one by one: given a file object, h5py looks for an external link's target in the same file.
    """
    node, names, hops, target = h5["/"], path.split("/"), 0, None
    while names:
        if (name := names.pop(0)) in ("", "."):
            continue
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None and target is None:
            return None
        if link is None or hops > MAX_HOPS:
            raise BadEpisode(f"{path} is a link to {target}, which is not in the file. Correct the link.")
        if isinstance(link, h5py.SoftLink):
            node = node.file["/"] if link.path.startswith("/") else node
            names, hops, target = link.path.split("/") + names, hops + 1, link.path
            continue
        if isinstance(link, h5py.ExternalLink):
            if remote:
                raise BadEpisode(
                    f"{path} is a link to {link.filename}, and links between files are followed only on a disk. "
                    "Build from a local, unpacked copy of both files."
                )
            if node.get(name) is None:
                raise UnreadableEpisode(
                    f"{path} is a link to {link.path} in {link.filename}, which is missing. "
                    "Put that file beside this one."
                )
        node = node[name]
    return node
