"""Sheets of labels, as people save them."""

import io

import pytest

import robomind_assets as rm
from robomind_assets.pipeline.curation.label_sheet import parse_labels
from robomind_assets.pipeline.curation.labels import cells_by_episode

INDEXES = {"pick/a": 0, "pick/b": 1, "wipe/c": 5}
WANTED = {
    "pick/a": {"success": False, "instruction": "lift it, gently", "grasp_score": 0.5},
    "pick/b": {"grasp_score": 0.5},
    "wipe/c": {"success": True, "instruction": "擦桌子", "grasp_score": 2.0},
}


def labels(data, path="cups.csv"):
    cells, unmatched = cells_by_episode(parse_labels(data.encode() if isinstance(data, str) else data, path), INDEXES)
    return {key: {column: cell.value for column, cell in own.items()} for key, own in cells.items()}, unmatched


def workbook(*pages, merge=None):
    book = pytest.importorskip("openpyxl").Workbook()
    for rows in pages:
        page = book.create_sheet()
        for row in rows:
            page.append(row)
    if merge:
        page.merge_cells(merge)
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        'episode,success,instruction,grasp_score\n0,false,"lift it, gently"\npick/*,,,0.5\nwipe/c,true,擦桌子,2\n',
        "\ufeffReview;;\r\n\r\nEpisode;Success?;Instruction;Grasp score\r\npick\\a;FALSCH;lift it, gently;0,5\r\n"
        ";;;\r\n1;N/A;-;0,5\r\n5;WAHR;擦桌子;2\r\n",
        '\tEpisode Index\tgrasp-score\tSUCCESS\tinstruction\n0\t0.0\t.5\t0\t"lift it,\n gently"\n1\t1.0\t5e-1\tNaN\t\n'
        "\tEpisode Index\tgrasp-score\tSUCCESS\tinstruction\n2\t5.0\t2\t1.0\t擦桌子",
        'episode_key, episode_index, success, instruction, grasp_score\npick/a, 0, no, "lift it, gently", 0.5\n'
        "pick/*, , , , 0.50\n*, 5, Yes, 擦桌子, 2.000",
    ],
    ids=["plain", "german-excel", "pandas", "typed"],
)
def test_csv_as_people_save_it(text):
    assert labels(text) == (WANTED, [])


def test_excel_with_a_title_notes_and_merged_cells():
    rows = [["Review"], [], [None, "Episode", "Success", "Instruction", "Grasp score"]]
    rows += [[None, 0, False, "lift it, gently", 0.5], [None, 1.0], [None, "wipe/*", True, "擦桌子", 2], [None, 9, 1]]
    data = workbook([["Notes"], ["on the second sheet"]], rows, merge="E4:E5")
    assert labels(data, "cups.xlsx") == (WANTED, ["cups.xlsx, line 7 (9)"])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "n/a", "-3"], [1, None, -3]),
        (["1", "1.250", ""], [1.0, 1.25, None]),
        (['"1,250"', '"0,5"', "2"], [1.25, 0.5, 2.0]),
        (["007", "012", "3"], ["007", "012", "3"]),
        (['"1,250.5"', "1 250", '"2,000,000"', "\uff12"], [1250.5, 1250.0, 2e6, 2.0]),
        (['"1.250,5"', '"0,5"'], [1250.5, 0.5]),
        (["yes", "No", ""], [True, False, None]),
        (["none", "slight", "N/A"], ["none", "slight", None]),
    ],
)
def test_a_column_has_one_type(cells, values):
    sheet = parse_labels("\n".join(["episode,x", *(f"{n},{cell}" for n, cell in enumerate(cells))]).encode(), "a.csv")
    assert repr([row.values.get("x") for row in sheet.rows]) == repr(values)


def test_rows_that_match_nothing_are_named_by_line():
    _, unmatched = labels('episode,instruction\n0,"two\nlines"\n\n7,a\nstack/*,b\n,c\n')
    assert unmatched == [
        "cups.csv, line 5 (7)",
        "cups.csv, line 6 ('stack/*')",
        "cups.csv, line 7 (no episode is named)",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,success\na,1", "no header with a column named episode"),
        ("episode,success\npick/*,true\n5,false\n1,false", "lines 2 and 4 disagree on success of pick/b"),
        ("episode_key,episode_index,split\npick/a,1,val", "line 2: 'pick/a' and 1 are different episodes"),
        ("episode,success\n0,maybe", "line 2: success is 'maybe'"),
        ("episode,split\n0,train\n1,test", "line 3: split is 'test'"),
        ("episode_index,split\n1.5,val", "line 2: episode_index is '1.5'"),
        ("episode,sucess\n0,1", "meant to be success"),
        ("episode,fps\n0,1", "already have a column fps"),
        ("episode,instruction,Instruction\n0,a,b", "2 columns named instruction"),
        ("episode,instruction\n0,lift it, gently", "line 2: more cells than columns"),
        ('episode,instruction\n0,"lift\n1,drop', "line 2: not valid CSV"),
        ("episode,score\n0,1\n1,(2)\n5,3", "line 3: score is .*name the column score_text"),
        ("episode,instruction\n0,#REF!", "line 2: instruction is '#REF!'"),
        ('episode,grams\n0,"1,250"', "line 2: grams is '1,250'. It may be thousands"),
        ("episode;grams\n0;0,5\n1;1.250", "line 3: grams is '1.250'. It may be thousands"),
        ("episode,instruction\n0,café".encode("cp1252"), "Save it as CSV UTF-8"),
    ],
)
def test_an_ambiguous_sheet_names_the_cause(text, cause):
    with pytest.raises(rm.RobomindError, match=f"cups.csv.*{cause}"):
        labels(text)


def test_an_ambiguous_workbook_names_the_cause():
    table = [["episode", "success"], [0, True]]
    for data, cause in [
        (workbook(table, table), "several sheets"),
        (workbook([*table, [1, "=B2"]]), "line 3: the formula in B3 has no saved result"),
        (b"episode,success", "not an Excel workbook"),
    ]:
        with pytest.raises(rm.RobomindError, match=cause):
            labels(data, "cups.xlsx")
