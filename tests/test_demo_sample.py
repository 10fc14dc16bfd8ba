"""The recordings that `robomind demo` writes."""

import pytest

from robomind_assets import demo


def test_an_interrupted_sample_leaves_no_dataset_that_would_pass_for_whole(tmp_path, monkeypatch):
    def write_and_stop(*arguments, write=demo.write_episode):
        write(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "write_episode", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        demo.write_sample(tmp_path / "data")
    assert list(tmp_path.rglob("*")) == [tmp_path / "data"]
