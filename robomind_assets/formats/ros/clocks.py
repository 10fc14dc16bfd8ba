"""When each message was sampled: by its header's stamp where that can be trusted, and else by its time of receipt."""

from collections.abc import Sequence

import numpy as np

from robomind_assets.formats.ros.topics import Timed
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array

CHOICES = (None, "header", "received")
# Stamps that differ by more than a second from those of other topics are from another clock.
LONGEST_DELAY = 10**9


def sample_times(topics: Sequence[Timed], choice: str | None) -> list[Array]:
    """In nanoseconds. A zero among a topic's stamps becomes the time of receipt less the topic's usual delay."""
    if choice not in CHOICES:
        raise BadEpisode(f'For a bag, `timestamps` is "header" or "received", not {choice!r}. Correct robomind.toml.')
    delays = [None if choice == "received" else _usual_delay(topic) for topic in topics]
    stamped = [delay for delay in delays if delay is not None]
    # A simulator's clock is far from the recorder's, and serves if every topic has it.
    shared = len(stamped) == len(topics) and max(stamped) - min(stamped) <= LONGEST_DELAY
    times = []
    for topic, delay in zip(topics, delays, strict=True):
        received, stamps = np.asarray(topic.received), topic.stamps()
        if delay is not None and (choice == "header" or shared or abs(delay) <= LONGEST_DELAY):
            times.append(np.where(stamps > 0, stamps, received - delay))
        else:
            times.append(received)
    return times


def _usual_delay(topic: Timed) -> int | None:
    """None if the topic has no stamps, or the same one throughout."""
    stamps = topic.stamps()
    given = stamps > 0
    if not given.any() or (given.sum() > 1 and not np.ptp(stamps[given])):
        return None
    delays = np.asarray(topic.received)[given] - stamps[given]
    return int(np.quantile(delays, 0.5, method="lower"))
