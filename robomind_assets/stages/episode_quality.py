"""Finding what is suspect in each episode."""

from robomind_assets.stages.run import Run


def check_episodes(run: Run) -> None:
    pass
