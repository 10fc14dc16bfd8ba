"""Every parser of our own, on damaged input and under a memory and a time cap: a refusal, never a hang or wrong bytes.

FUZZ_CASES sets how many inputs each one gets.
"""

import os
import re
import resource
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from robomind_assets.formats.hdf5 import heap, sidecars
from robomind_assets.media import mp4, payloads, pictures
from robomind_assets.model.errors import RobomindError
from tests import faults, test_heap, test_video

CASES = int(os.environ.get("FUZZ_CASES", 1000))
SPARE_BYTES, SECONDS = 2**30, 10
EXTREMES = [b"\0", b"\1", b"\x7f", b"\xff", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0" * 8, b"\xff" * 8]


def damaged(random, whole, places):
    """One to three fields are overwritten, and now and then the end is cut off."""
    data = bytearray(whole)
    for place in random.choice(places, random.integers(1, 4)):
        value = EXTREMES[random.integers(len(EXTREMES))] if random.random() < 0.7 else random.bytes(1)
        data[place : place + len(value)] = value
    return bytes(data[: random.integers(len(data))] if random.random() < 0.1 else data)


def heap_references(random):
    data = damaged(random, test_heap.SOUND, test_heap.STRUCTURE)
    count = len(test_heap.EXPECTED)
    references = data[test_heap.REFERENCES :][: heap.REFERENCE.size * count].ljust(heap.REFERENCE.size * count, b"\0")
    found = list(heap.elements(test_video.reading(data), references, 0, 1))
    for payload, written in zip(found, test_heap.EXPECTED, strict=True):
        # A reference turned to length 0 is HDF5's own null, which the caller rejects as no picture.
        if payload.data:
            assert (payload.offset, len(payload.data)) == (test_heap.SOUND.index(written), len(written))


def mp4_tables(random):
    whole = test_video.encoded("h264 with B-frames")
    data = damaged(random, whole, np.arange(whole.rfind(b"moov") - 4, len(whole)))
    index = mp4.index(test_video.reading(data), len(data))
    assert len(index.spans(0, len(index))) == len(index) <= test_video.FRAMES


def packed_pixels(random):
    whole = payloads.pack(np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3))
    camera = test_video.CAMERA.but(height=4, width=6, encoding="raw")
    pictures.decode(damaged(random, whole, np.arange(8, len(whole))), camera)


def jpeg_headers(random):
    whole = pictures.encode_jpeg(np.zeros((16, 24, 3), np.uint8))
    camera = test_video.CAMERA.but(height=16, width=24, encoding="jpeg")
    data = damaged(random, whole, np.arange(2, len(whole)))
    payloads.header(data, "colour"), payloads.whole_length(data)
    pictures.decode(data, camera)


def instruction_tables(random):
    characters = list('title\n,task,instruction\n0,pour,"pour the tea, then stop"\n1,wipe,wipe it\n')
    for place in random.integers(len(characters), size=2):
        characters[place] = random.choice(['"', ",", ";", "\n", "\r", "\0", "", "\t", "é"])
    text = "".join(characters)
    for task, instruction in sidecars.read_instructions(text, "instr.csv").items():
        assert set(task + instruction) <= set(text)


PARSERS = {
    each.__name__: each for each in (heap_references, mp4_tables, packed_pixels, jpeg_headers, instruction_tables)
}


def cap_memory():
    in_use = int(re.findall(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_BYTES,) * 2)


def fuzz(name):
    test_video.encoded("h264 with B-frames")  # The encoder's threads are no part of what is capped.
    cap_memory()
    outcomes = Counter()
    for seed in range(CASES):
        signal.alarm(SECONDS)
        try:
            PARSERS[name](np.random.default_rng(seed))
            outcomes["read"] += 1
        except ValueError, RobomindError:
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(outcomes["read"], outcomes["refused"]) > CASES / 100, outcomes


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_is_refused_or_read(name):
    assert faults.in_victim(fuzz, name) == 0


def bad_recordings(folder):
    from tests import test_bags, test_demos, test_paimon_sources, test_rlds

    cap_memory()
    for number, check in enumerate(
        [
            *(
                partial(test_bags.test_damage_anywhere_is_at_worst_a_rejection, kind=kind)
                for kind in ("bag", "mcap", "db3")
            ),
            test_bags.test_empty_and_mislabelled_files,
            test_demos.test_bad_files_and_bad_demos_are_rejected_by_name,
            test_rlds.test_splits_outcomes_encodings_and_damaged_shards,
            test_paimon_sources.test_any_table_builds_given_its_episode_and_order_columns,
        ]
    ):
        signal.alarm(12 * SECONDS)
        (folder / str(number)).mkdir()
        check(folder / str(number))


@pytest.mark.slow
def test_bad_recordings_are_rejected_within_the_caps(tmp_path):
    pytest.importorskip("rosbags"), pytest.importorskip("tfrecord")
    assert faults.in_victim(bad_recordings, tmp_path) == 0
