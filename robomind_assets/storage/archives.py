"""Reading `.tar.gz`, `.tar` and `.zip` files, whole or in parts. No member becomes a path on a disk."""

import lzma
import re
import tarfile
import time
import zipfile
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import IO, Any, cast

from isal import igzip, igzip_lib, isal_zlib

from robomind_assets import storage
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import disk
from robomind_assets.storage.ranges import RangeFile, ReadAhead

NAME = re.compile(
    r"(?P<whole>(?P<stem>.*)\.(?:tar\.gz|tgz|tar|zip))"
    r"(?:\.(?:part[-_]?(?P<letters>[a-z]+)|(?:part[-_]?)?(?P<number>\d+)))?",
    re.IGNORECASE,
)
# RoboMIND's largest episodes are a few gigabytes.
MAX_MEMBER_BYTES = 32 * 2**30
# Small enough to stay in the processor's cache between inflating, summing and writing.
READ_BYTES = 2**19
DECODING_ERRORS: tuple[type[Exception], ...] = (
    EOFError,
    igzip.BadGzipFile,
    cast(type[Exception], igzip_lib.IsalError),
    zlib.error,
    zipfile.BadZipFile,
    tarfile.TarError,
)
# zipfile passes on what its decoders and parsers raise, and raises RuntimeError for a password or an unknown method.
ZIP_ERRORS: tuple[type[Exception], ...] = (*DECODING_ERRORS, RuntimeError, OSError, ValueError, lzma.LZMAError)


class Incomplete(RobomindError):
    """The archive ends early. The members before that point are whole."""


class Damaged(RobomindError):
    """The archive fails its checksum or does not decode, so no member of it can be trusted."""


class Unreadable(RobomindError):
    """A part cannot be read now, or is no longer the one that was listed."""


class DamagedMember(RobomindError):
    """One member cannot be read. The others can."""


@dataclass(frozen=True)
class Archive:
    """`parts` are its files as far as none is missing or short, and `gap` says what is wrong after them."""

    path: str
    parts: tuple[str, ...]
    sizes: tuple[int, ...]
    fingerprint: str
    gap: str | None = None

    @property
    def is_zip(self) -> bool:
        return self.path.lower().endswith(".zip")


@dataclass(frozen=True)
class Member:
    """A file in an archive. It can be read only until the next one is asked for."""

    name: str
    size: int
    mtime_ns: int
    blocks: Callable[[], Iterator[bytes]]


def files_by_archive(files: Iterable[str]) -> dict[str, dict[int, str]]:
    """Each archive's files by their part number, which is -1 for a whole one."""
    numbered: dict[str, dict[int, str]] = defaultdict(dict)
    for file in files:
        if match := NAME.fullmatch(file):
            numbered[match["whole"]][_part_number(match)] = file
    return numbered


def find(files: Iterable[str], options: storage.Options = None) -> Iterator[Archive]:
    for path, parts in sorted(files_by_archive(files).items()):
        # Parts that have been joined are the same bytes again.
        yield _archive(path, {0: path} if -1 in parts else parts, options)


def _part_number(match: re.Match[str]) -> int:
    if letters := (match["letters"] or "").lower():
        # After yz, GNU split goes on with zaaa.
        before, letters = (25 * 26, letters[1:]) if re.fullmatch("z...", letters) else (0, letters)
        return before + sum((ord(letter) - ord("a")) * 26**power for power, letter in enumerate(letters[::-1]))
    return int(match["number"]) if match["number"] else -1


def _archive(path: str, parts: dict[int, str], options: storage.Options) -> Archive:
    numbers = sorted(parts)
    files = storage.infos([parts[number] for number in numbers], options)
    sizes = [file.size or 0 for file in files]
    # Numbered parts may start at 0 or at 1, and lettered ones start at aa.
    first = 1 if numbers[0] == 1 and parts[1][-1].isdigit() else 0
    count, gap = 0, None
    while count < len(numbers) and gap is None:
        if numbers[count] != first + count:
            gap = f"the part before {parts[numbers[count]]} is missing"
        else:
            if count + 1 < len(numbers) and sizes[count] < max(sizes):
                gap = f"{parts[numbers[count]]} is shorter than the other parts"
            count += 1
    whole = tuple(parts[number] for number in numbers[:count])
    return Archive(path, whole, tuple(sizes[:count]), " ".join(map(storage.fingerprint, files)), gap)


def members(archive: Archive, options: storage.Options = None) -> Generator[Member]:
    """The regular files, in order. A `.tar.gz` is checked after the last. Read them within `explained`."""
    with explained(archive), _joined(archive, options) as file:
        for member in _zip_members(archive, file) if archive.is_zip else _tar_members(archive, file):
            if member.size > MAX_MEMBER_BYTES:
                raise Damaged(
                    f"{member.name} in {archive.path} expands past the limit of {MAX_MEMBER_BYTES >> 30} GiB. "
                    "If you trust the archive, unpack it."
                )
            yield member
        if archive.gap:
            raise EOFError


@contextmanager
def explained(archive: Archive) -> Iterator[None]:
    try:
        yield
    except DECODING_ERRORS as error:
        ends_early = isinstance(error, EOFError) or re.search(
            "end of data|truncated header|empty file|not a zip file", str(error)
        )
        if ends_early or not archive.parts:
            cause = archive.gap or "it ends early, or its last part is missing"
            raise Incomplete(f"{archive.path} is incomplete: {cause}. Download the rest, and build again.") from None
        raise Damaged(
            f"{archive.path} is damaged ({error}), so none of it is used. If it is still downloading, build again "
            "once it is complete. Otherwise download it again."
        ) from None


def _tar_members(archive: Archive, file: IO[bytes]) -> Iterator[Member]:
    # `igzip.open` adds a buffer, whose reading ahead would meet a cut before the last whole members were given.
    stream: Any = file if archive.path.lower().endswith(".tar") else isal_zlib._GzipReader(cast(Any, file), READ_BYTES)
    # This mode only ever seeks forwards here, and copies far less than the stream mode does.
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8", errors="backslashreplace") as tar:
        for entry in tar:
            if entry.isfile():
                blocks = partial(_blocks, partial(tar.extractfile, entry))
                if not entry.issparse():
                    blocks = partial(_plain_blocks, stream, entry)
                yield Member(entry.name, entry.size, int(entry.mtime * 10**6) * 1000, blocks)
        # tarfile takes a header that is cut short or garbled for the end, which is marked by zeros.
        rest = b"".join(block.strip(b"\0")[:1] for block in iter(partial(stream.read, READ_BYTES), b""))
        if stream.tell() < tar.offset + 2 * tarfile.BLOCKSIZE:
            raise EOFError
        if rest:
            raise tarfile.ReadError("a header is garbled")


def _zip_members(archive: Archive, file: IO[bytes]) -> Iterator[Member]:
    def blocks(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        try:
            yield from _blocks(partial(opened.open, entry))
        except ZIP_ERRORS as error:
            raise DamagedMember(
                f"{entry.filename} cannot be read from {archive.path}: {error}. Download that again."
            ) from None

    try:
        opened = zipfile.ZipFile(file)
    except ZIP_ERRORS as error:
        raise zipfile.BadZipFile(error) from None
    with opened:
        for entry in opened.infolist():
            if not entry.filename.endswith("/"):
                mtime = int(time.mktime((*entry.date_time, 0, 0, -1)))
                yield Member(entry.filename, entry.file_size, mtime * 10**9, partial(blocks, entry))


def _blocks(open_member: Callable[[], Any]) -> Iterator[bytes]:
    with open_member() as content:
        yield from iter(partial(content.read, READ_BYTES), b"")


def _plain_blocks(stream: IO[bytes], entry: tarfile.TarInfo) -> Iterator[bytes]:
    """tarfile's own reader would copy each block twice."""
    stream.seek(entry.offset_data)
    for start in range(0, entry.size, READ_BYTES):
        if len(block := stream.read(length := min(READ_BYTES, entry.size - start))) < length:
            raise EOFError
        yield block


def copy(archive: Archive, member: Member, write: Callable[[bytes], object]) -> int:
    """Pass a member's bytes to `write`, and return their CRC-32."""
    checksum = 0
    with explained(archive):
        for block in member.blocks():
            write(block)
            checksum = isal_zlib.crc32(block, checksum)
    return checksum


@contextmanager
def _joined(archive: Archive, options: storage.Options) -> Iterator[IO[bytes]]:
    """An archive's parts as one file."""
    size, read_at = sum(archive.sizes), _Parts(archive, options).read_at
    with ExitStack() as stack:
        if storage.is_remote(archive.path):
            read_at = stack.enter_context(closing(ReadAhead(size, read_at))).read_at
        yield cast(IO[bytes], RangeFile(size, read_at))


class _Parts:
    def __init__(self, archive: Archive, options: storage.Options) -> None:
        self._parts, self._options = archive.parts, options
        self._starts = [0, *accumulate(archive.sizes)]
        self._open = lru_cache(1)(disk.OpenFile)

    def read_at(self, length: int, offset: int) -> bytes:
        pieces, stop = [], offset + length
        while offset < stop:
            number = bisect_right(self._starts, offset) - 1
            start, end = self._starts[number : number + 2]
            pieces.append(self._read(self._parts[number], min(stop, end) - offset, offset - start))
            offset += len(pieces[-1])
        return b"".join(pieces)

    def _read(self, part: str, length: int, offset: int) -> bytes:
        """Whatever goes wrong here says nothing of the archive's content, and so must not pass for a cut."""
        try:
            if storage.is_remote(part):
                data = storage.read_range(part, offset, length, self._options)
            else:
                data = self._open(part).read_at(length, offset)
        except OSError as error:
            raise Unreadable(f"{part} cannot be read: {error}. Restore it, or check its permissions.") from None
        if len(data) < length:
            raise Unreadable(f"{part} changed during the build. Build again.")
        return data
