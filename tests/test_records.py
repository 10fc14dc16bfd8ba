"""A record can gain or lose a field, and every table that we write is on the list that recovery goes by."""

from dataclasses import dataclass, field
from typing import Annotated

from robomind_assets.lake.database import Database
from robomind_assets.model import records
from robomind_assets.model.records import Record, Step


@dataclass(frozen=True)
class Before(Record):
    table = "notes"
    key: str
    dropped: int = 0


@dataclass(frozen=True)
class After(Record):
    table = "notes"
    key: str
    weight: Annotated[float, "Added later"] = 1.5
    steps: list[Step] = field(default_factory=list)
    remark: str | None = None


def test_rows_written_before_a_field_have_its_default(tmp_path):
    def db():
        return Database(str(tmp_path), "cups")

    db().replace(Before, [Before("a", 3)])
    db().table("notes").handle.create_tag("v1")
    assert db().rows(After) == [After("a")]
    assert not db().replace(After, [After("a")])

    later = [After("a", 0.0, [Step(description="lift", start_frame=0, end_frame=2)], "slow"), After("b")]
    assert db().replace(After, later)
    assert db().rows(After) == later
    assert db().tagged(After, "v1").to_pylist() == [vars(After("a"))]
    assert db().table("notes").fields[2] == ("weight", "DOUBLE", "Added later")


def test_every_record_is_listed():
    defined = {each for each in vars(records).values() if isinstance(each, type) and issubclass(each, Record)}
    assert defined - {Record} == set(records.RECORDS)
