"""Where settings come from, and what a mistake in them says."""

import pytest

import robomind_assets as rm
from robomind_assets import settings


def test_arguments_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "robomind.toml").write_text('\ufeffdata = "raw"\nwarehouse = "lake"\n[datasets.a]\npath = "x"\n')
    monkeypatch.chdir(tmp_path.parent)
    file = tmp_path / "robomind.toml"
    loaded = settings.load(file)
    assert (loaded.data, loaded.warehouse) == (str(tmp_path / "raw"), str(tmp_path / "lake"))
    assert loaded.dataset("a").path == (str(tmp_path / "x"),)
    assert settings.load(data=tmp_path).warehouse == str(tmp_path / "lake")
    monkeypatch.setenv("ROBOMIND_WAREHOUSE", "s3://bucket/lake/")
    assert settings.load(file).warehouse == "s3://bucket/lake"
    assert settings.load(file, warehouse="here").warehouse == str(tmp_path.parent / "here")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('warehose = "x"', "unknown key 'warehose'; did you mean 'warehouse'"),
        ('[datasets.a]\ncolor_order = "rgb"', "datasets.a: unknown key 'color_order'; did you mean 'colour_order'"),
        ("[datasets.a.curation]\nexlude = []", "datasets.a.curation: unknown key 'exlude'; did you mean 'exclude'"),
        ('[datasets.a]\nrenditions = ["224"]', 'renditions.0: write a size as "HEIGHTxWIDTH"'),
        ("[datasets.a]\nvalidation_fraction = 10", "validation_fraction: Input should be less than 1"),
        ("[datasets.a.curation.trim]\nkey = [9, 3]", "the smaller number first"),
        ("[datasets.a]\nrenditions = 224", r"renditions: Input should be a list in \[brackets\]"),
        ("[datasets.a.curation]\nexclude = [2, 5]", r'exclude_where = "episode_index IN \(2, 5\)"'),
        ("data = raw", r"is not valid TOML: .*line 1"),
        ("[datasets.a]\n[datasets.a]", r"line 2.*Write each heading and key once"),
        ("[datasets.a]\nfps = 30\nfps = 50\n", r"line 3.*Write each heading and key once"),
        ("fps = 30", r"it belongs under \[datasets.NAME\] or under \[mixtures.NAME\]$"),
        ("[datasets.a]\ntrim_idle = true", r"it belongs under \[datasets.NAME.curation\]$"),
        ('[datasets.a]\nwarehouse = "x"', "it belongs above the first heading$"),
        ("[cups]\nfps = 30", r"a dataset's is written \[datasets.cups\]"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "robomind.toml").write_text(text)
    with pytest.raises(rm.RobomindError, match=f"robomind.toml.*{message}"):
        settings.load(tmp_path / "robomind.toml")


def test_settings_for_a_misspelt_dataset_stop_the_build(project):
    project.add("a")
    project.config.write_text('[datasets.h5_agilex_3RGB.curation]\nexclude = ["*"]\n')
    with pytest.raises(rm.RobomindError, match=r"h5_agilex_3RGB.*did you mean 'h5_agilex_3rgb'"):
        project.build()
