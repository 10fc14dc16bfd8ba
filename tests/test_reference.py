"""docs/reference.md has every public call and command, with their real arguments."""

import inspect
import re
from functools import reduce

import pytest
import typer

import robomind_assets as rm
from robomind_assets.cli import app
from robomind_assets.reading import PublishedMixture
from tests.factories import CHECKOUT

PAGE = (CHECKOUT / "docs" / "reference.md").read_text(encoding="utf-8")
# Each as (owner, attributes, arguments in brackets), such as ("data", ".sql", "(query)").
NAMED = re.findall(r"`(rm|data|mixture|windows|mixed|loader|space|normalizer|frames)((?:\.\w+)+)(\(.*?\))?`", PAGE)
COMMON_OPTIONS = {"--warehouse", "--config", "--json"}


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in listed if parameter.name != "self"]


def test_each_call_has_its_real_signature():
    pytest.importorskip("torch")
    from robomind_assets.training.loader import Loader
    from robomind_assets.training.windows import Windows

    owners = {"rm": rm, "data": rm.Dataset, "mixture": PublishedMixture, "windows": Windows, "mixed": rm.mix}
    owners |= {"loader": Loader, "space": rm.ActionSpace, "normalizer": rm.Normalizer, "frames": rm.lerobot}
    for owner, attributes, arguments in NAMED:
        real = reduce(getattr, attributes.split(".")[1:], owners[owner])
        if arguments:
            assert parameters(eval(f"lambda {arguments[1:-1]}: None")) == parameters(real), owner + attributes
        else:
            assert not inspect.isfunction(real), f"{owner}{attributes} is written without its arguments"


def test_every_public_name_is_there():
    public = {("rm", name) for name in rm.__all__}
    for owner, kind in {"data": rm.Dataset, "mixture": PublishedMixture}.items():
        public |= {(owner, name) for name in dir(kind) if not name.startswith("_")}
    named = {(owner, attributes.split(".")[1]) for owner, attributes, _ in NAMED}
    assert public - named == {("mixture", "sources")}  # Only the package uses that one.


def test_every_command_is_there_with_its_options():
    rows = re.findall(r"^\| `robomind (\w+).*?` \|(.*?)\|", PAGE, re.MULTILINE)
    real = {
        name: {word for option in command.params for word in (*option.opts, *option.secondary_opts) if word[0] == "-"}
        for name, command in typer.main.get_command(app).commands.items()
    }
    written = {name: set(re.findall(r"--[\w-]+", options)) for name, options in rows}
    assert written == {name: options - COMMON_OPTIONS for name, options in real.items()}
