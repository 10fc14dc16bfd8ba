"""The split of an episode whose source states none."""

import hashlib


def position(episode_key: str) -> float:
    """From 0 to 1. It depends on the key alone, so that adding episodes never moves one."""
    return int.from_bytes(hashlib.sha256(episode_key.encode()).digest()[:8]) / 2**64


def by_hash(episode_key: str, validation_fraction: float) -> str:
    return "val" if position(episode_key) < validation_fraction else "train"
