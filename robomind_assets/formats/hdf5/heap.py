"""Reads variable-length elements straight from an HDF5 file, with the offset of each.

h5py does not tell where such an element lies, and link mode needs to know. The file format does (specification
3.0, section III.E): the dataset holds a 16-byte reference per element, to an object in a global heap collection.
"""

import struct
from collections.abc import Callable, Iterator

from robomind_assets.model.layout import Payload

type ReadAt = Callable[[int, int], bytes]

REFERENCE = struct.Struct("<IQI")  # element count, collection address, object number
COLLECTION = struct.Struct("<4sB3xQ")  # signature, version, size with this header
OBJECT = struct.Struct("<H6xQ")  # number, size without this header or padding
RECENT_COLLECTIONS = 4
SMALLEST_COLLECTION = 4096
LARGEST_COLLECTION = 256 * 2**20


class DamagedHeap(ValueError):
    """The bytes are not what the format promises."""


def elements(read_at: ReadAt, references: bytes, base: int, itemsize: int) -> Iterator[Payload]:
    """The element that each reference points to. `base` is the size of the file's user block."""
    # Small elements share collections, and a writer may go back to fill an earlier one.
    recent: dict[int, tuple[memoryview, dict[int, slice]]] = {}
    for count, address, number in REFERENCE.iter_unpack(references):
        if count == 0:
            yield Payload(b"")
            continue
        length = count * itemsize
        if address not in recent:
            if len(recent) == RECENT_COLLECTIONS:
                del recent[next(iter(recent))]
            recent[address] = _collection(read_at, base + address, length)
        data, objects = recent[address]
        span = objects.get(number)
        if span is None or span.stop - span.start != length:
            raise DamagedHeap(f"the heap at byte {address} has no object {number} of {length} bytes")
        yield Payload(data[span], base + address + span.start)


def _collection(read_at: ReadAt, address: int, expected: int) -> tuple[memoryview, dict[int, slice]]:
    if expected > LARGEST_COLLECTION or address >= 2**62:
        raise DamagedHeap(f"a reference asks for {expected} bytes at byte {address}")
    # A picture usually has a collection to itself, so one read of about its size gets the whole.
    data = read_at(max(SMALLEST_COLLECTION, COLLECTION.size + OBJECT.size + _padded(expected)), address)
    signature, version, size = COLLECTION.unpack_from(data.ljust(COLLECTION.size))
    if (signature, version) != (b"GCOL", 1) or size > LARGEST_COLLECTION:
        raise DamagedHeap(f"there is no heap at byte {address}")
    if size > len(data):
        data = read_at(size, address)
    if size > len(data):
        raise DamagedHeap(f"the file ends inside the heap at byte {address}")
    objects = {}
    position = COLLECTION.size
    while position + OBJECT.size <= size:
        number, length = OBJECT.unpack_from(data, position)
        if number == 0:  # The free space comes last.
            break
        position += OBJECT.size
        if position + length > size or number in objects:
            raise DamagedHeap(f"object {number} does not fit the heap at byte {address}")
        objects[number] = slice(position, position + length)
        position += _padded(length)
    return memoryview(data), objects


def _padded(length: int) -> int:
    return -(-length // 8) * 8
