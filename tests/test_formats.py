"""Every format, compression and encoding gives the table that was saved, or says what it is."""

import bz2
import gzip
import json
import lzma
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest

from ppl_mlp import DataWarning, read_table
from ppl_mlp._internal import limits
from ppl_mlp.io import alike, values

TABLE = pd.DataFrame(
    {"size": [1.5, np.nan, 3.25, 4.5], "town": ["Köln", "Oslo", "Köln", "R&D"], "n": [1, 2, 3, 5]}
)
CSV = TABLE.to_csv(index=False)
ARFF = """% A comment
@RELATION towns
@ATTRIBUTE size NUMERIC
@ATTRIBUTE town {Köln,Oslo,R&D}
@ATTRIBUTE n NUMERIC
@DATA
1.5,Köln,1
?,Oslo,2
3.25,Köln,3
4.5,R&D,5
"""


def zipped(path, *names):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, CSV)


WRITERS = {
    "gzip": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "bzip2": lambda path: path.write_bytes(bz2.compress(CSV.encode("cp1252"))),
    "xz": lambda path: path.write_bytes(lzma.compress(CSV.encode("utf-16"))),
    "zip": lambda path: zipped(path, "data/table.csv", "__MACOSX/data/._table.csv"),
    "ARFF": lambda path: path.write_text(ARFF, "utf-8"),
    "ARFF-gzip": lambda path: path.write_bytes(gzip.compress(ARFF.encode())),
    "Feather": TABLE.to_feather,
    "Stata": lambda path: TABLE.to_stata(path, write_index=False),
    "Stata-118": lambda path: TABLE.to_stata(path, write_index=False, version=118),
    "ARFF-utf-16": lambda path: path.write_text(ARFF, "utf-16"),
    "Parquet": TABLE.to_parquet,
    "JSON-utf-16": lambda path: path.write_text(TABLE.to_json(indent=2), "utf-16"),
    "JSON-lists": lambda path: path.write_text(json.dumps(TABLE.to_dict("list"))),
    "JSON-sorted": lambda path: path.write_text(json.dumps(TABLE.to_dict("split"), sort_keys=True)),
    "JSON-lines": lambda path: TABLE.to_json(path, orient="records", lines=True),
    **{
        f"JSON-{orient}": lambda path, orient=orient: TABLE.to_json(path, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_told_from_its_content(name, tmp_path):
    WRITERS[name](tmp_path / "table")
    found = read_table(tmp_path / "table").astype({"town": object})
    pd.testing.assert_frame_equal(found, TABLE, check_dtype=False, check_column_type=False)


@pytest.mark.parametrize("name", ["gzip", "xz", "bzip2", "Feather", "Stata", "JSON-records"])
def test_a_damaged_file_is_refused_under_its_formats_name(name, tmp_path):
    WRITERS[name](path := tmp_path / "table")
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match=f"as {name.partition('-')[0]}"):
        read_table(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(TABLE), "as pickle: that format is not read"),
        (b'[{"a": {"b": 1}}, {"a": {"b": 2}}]', "as JSON: 'a' holds nested values"),
        (b"@relation r\n@attribute s relational\n@data\nx\n", "as ARFF: line 2"),
        (b"@relation r\n@attribute s {a,b}\n@data\na\nc\n", "'c' in column 's', line 5"),
        (b"@relation r\n@attribute s real\n@data\n1,2\n", "line 4 has 2 values for 1"),
        (b"@relation r\n@attribute s real\n@data\n{1 2}\n", "an index below 1"),
    ],
    ids=["pickle", "nested", "relational", "undeclared", "long row", "sparse index"],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "table")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize(
    "name",
    [
        *["PAR1", "ARROW1", "PK", "BZh91AY&SY", "$FL2", "%PDF-1", "<stata_dta>", "HEADER RECORD*"],
        *["@relation", "@relation id", "[[a]]", "[{a}]", "[[1]] m", "{a}", "[kg]", "“NUMPY"],
        pytest.param("x" * 256 + "mustard", id="ustar"),
    ],
)
def test_a_columns_name_is_no_signature(name, separator, tmp_path):
    table = TABLE.rename(columns={"size": name})
    table.to_csv(tmp_path / "t", sep=separator, index=False, encoding="cp1252")
    found = read_table(tmp_path / "t")
    pd.testing.assert_frame_equal(found, table, check_dtype=False, check_column_type=False)


NUMBERS = pd.DataFrame({"a": [0.5, 1.5, 2.5], "b": [3.5, np.nan, 0.1]})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("orient", ["index", "columns"])
@pytest.mark.parametrize(
    "table",
    [
        NUMBERS,
        NUMBERS[:1],
        NUMBERS[["a"]],
        NUMBERS.set_axis([70, 3, 12]),
        NUMBERS.set_axis(pd.date_range("2024-01-01", periods=3)),
        TABLE.set_axis(list("wxyz")),
        TABLE.set_axis(["0", "1", "2"], axis="columns"),
    ],
)
def test_json_objects_are_told_to_be_rows_or_columns(table, orient, tmp_path):
    table.to_json(tmp_path / "t", orient=orient, date_format="iso")
    found, table = read_table(tmp_path / "t"), table.reset_index(drop=True)
    pd.testing.assert_frame_equal(found, table, check_dtype=False, check_column_type=False)


@pytest.mark.parametrize("index", [list("xyz"), [2021, 2022, 2023]])
def test_json_that_reads_either_way_is_read_by_columns_with_a_warning(index, tmp_path):
    NUMBERS.set_axis(index).to_json(tmp_path / "t")
    with pytest.warns(DataWarning, match='orient="index"'):
        np.testing.assert_array_equal(read_table(tmp_path / "t"), NUMBERS)


def test_a_word_among_jsons_numbers_is_missing_or_refused(tmp_path):
    (tmp_path / "t").write_text('{"a": [0.5, "n/a", null, 2], "b": [1, 2, "refused", 4]}')
    with pytest.raises(ValueError, match="'refused' in column 'b'"):
        read_table(tmp_path / "t")
    found = read_table(tmp_path / "t", missing="refused").astype(float)
    np.testing.assert_array_equal(found.T, [[0.5, np.nan, np.nan, 2], [1, 2, np.nan, 4]])


def test_json_arrays_are_rows(tmp_path):
    NUMBERS.to_json(tmp_path / "t", orient="values")
    np.testing.assert_array_equal(read_table(tmp_path / "t"), NUMBERS)


def test_arff_as_weka_writes_it(tmp_path):
    text = r"""@relation 'a survey'
        @attribute 'net pay' real % in euros
        @attribute town{Köln, 'New York', "a,b", 'O\'Hare', 5%}
        @attribute note string
        @attribute seen date "dd/MM/yyyy 'at' HH:mm"
        @attribute born DATE
        @data
        0.1,Köln,plain,'02/01/2024 at 10:30',2001-04-03T12:12:12
        % A comment
        ?, 'New York', "50 % of \"it\", or so", ?, ? % Another
        {1 'a,b', 2 'x, y'}
        {0 2.5}, {3}
        1e3	'O\'Hare'	東京	?	?
        -1,5%,?,?,?
    """
    (tmp_path / "t").write_text(text, "utf-8")
    with pytest.warns(DataWarning, match="weights='instance_weight'"):
        found = read_table(tmp_path / "t")
    np.testing.assert_array_equal(found["net pay"], [0.1, np.nan, 0, 2.5, 1000, -1])
    assert found["town"].tolist() == ["Köln", "New York", "a,b", "Köln", "O'Hare", "5%"]
    assert found["note"].dropna().tolist() == ["plain", '50 % of "it", or so', "x, y", "東京"]
    assert found["seen"].dropna().tolist() == [pd.Timestamp("2024-01-02 10:30")]
    assert found["born"].dropna().tolist() == [pd.Timestamp("2001-04-03 12:12:12")]
    assert found["instance_weight"].tolist() == [1, 1, 1, 3, 1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [114, 118])
def test_a_few_stata_labels_leave_a_variable_numeric(version, tmp_path):
    table = pd.DataFrame({"age": [20, 31, 99, 45, 98], "sex": [1, 2, 2, 1, 9], "n": range(5)})
    labels = {"sex": {1: "m", 2: "f", 9: "refused"}, "n": {-1: "unused"}}
    labels["age"] = {98: "refused", 99: "refused"}
    table.to_stata(path := tmp_path / "t", write_index=False, value_labels=labels, version=version)
    with pytest.warns(DataWarning, match="'age' is read as numbers.*99 is 'refused'.*missing="):
        found = read_table(path)
    assert found[["age", "n"]].equals(table[["age", "n"]].astype("int32"))
    assert found["sex"].cat.categories.tolist() == ["m", "f", "refused"]
    for missing in ([9, 98, 99], "refused"):
        found = read_table(path, missing=missing)
        np.testing.assert_array_equal(found["age"], [20, 31, np.nan, 45, np.nan])
        assert found["sex"].cat.categories.tolist() == ["m", "f"]
    assert read_table(path, text="age")["age"].tolist() == ["20", "31", "refused", "45", "refused"]


def test_missing_applies_to_a_typed_files_categories(tmp_path):
    TABLE.astype({"town": "category"}).to_parquet(tmp_path / "t")
    assert read_table(tmp_path / "t", missing="Oslo")["town"].isna().tolist() == [0, 1, 0, 0]


def test_archives_keep_to_the_limits(tmp_path, monkeypatch):
    zipped(tmp_path / "two", "a.csv", "b.csv")
    with pytest.raises(ValueError, match=r"\['a.csv', 'b.csv'\]"):
        read_table(tmp_path / "two")
    (tmp_path / "bomb").write_bytes(gzip.compress(b"1,2\n" * 10**6))
    pd.DataFrame({"x": np.zeros(10**6)}).to_feather(tmp_path / "zeros", compression="zstd")
    monkeypatch.setattr(limits, "FILE_BYTES", 10**5)
    for name in ("bomb", "zeros"):
        with pytest.raises(ValueError, match="Export fewer rows"):
            read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("label", "saved_as", "named"),
    [
        ("Łódź", "cp1250", "cp1250"),
        ("Łódź", "utf-8-sig", "utf-8-sig"),
        ("Łódź", "utf-8-sig", "utf-8"),
        ("東京", "shift_jis", "shift_jis"),
        *[("ÄÖÜ", encoding, None) for encoding in ("cp1252", "utf-8", "utf-16")],
    ],
)
def test_encodings(label, saved_as, named, tmp_path):
    (tmp_path / "t.csv").write_bytes(("town,x\n" + f"{label},1\n{label},2\n" * 25).encode(saved_as))
    assert set(read_table(tmp_path / "t.csv", encoding=named)["town"]) == {label}


def test_a_hidden_sheet_is_no_table_unless_it_is_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        TABLE.to_excel(book, sheet_name="data", index=False)
        pd.concat([TABLE] * 2).to_excel(book, sheet_name="lookup", index=False)
        book.sheets["lookup"].sheet_state = "hidden"
    assert len(read_table(tmp_path / "t.xlsx")) == 4
    assert len(read_table(tmp_path / "t.xlsx", sheet="lookup")) == 8


POOLS = [
    ["1", "2", "-30"],
    ["1", "2", "NA"],
    ["1,5", "2,25", "3"],
    ["1,0", "2,00", "3"],
    ["1.234,5", "2,5", ""],
    ["5%", "10%", "0%"],
    ["5 kg", "7 kg"],
    ["5 m", "7 m"],
    ["1e3", "2", "12345678901234567890"],
    ["a", "b", "None"],
    ["a", "b", "c", "d", "7"],
    ["true", "false"],
    ["2024-01-05", "2024-03-07"],
    ["", "?"],
]


def wide_file(path, columns, seed=0):
    rng = np.random.default_rng(seed)
    cells = {f"c{i}": rng.choice(POOLS[i % len(POOLS)], 30) for i in range(columns)}
    pd.DataFrame(cells).to_csv(path, sep=";", index=False)
    return path


def test_columns_parsed_together_equal_those_parsed_alone(tmp_path, monkeypatch):
    path = wide_file(tmp_path / "wide.csv", 3 * len(POOLS))
    together = read_table(path, text=["c0", "c1"])
    monkeypatch.setattr(alike, "_FEWEST_COLUMNS", 10**6)
    alone = read_table(path, text=["c0", "c1"])
    pd.testing.assert_frame_equal(together, alone)
    assert together.attrs == alone.attrs


def test_a_wide_table_is_parsed_in_a_few_passes(tmp_path, monkeypatch):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 300)).round(4)).add_prefix("x")
    table.to_csv(tmp_path / "wide.csv", index=False)
    passes, column = [], values._Column
    monkeypatch.setattr(values, "_Column", lambda *given: passes.append(1) or column(*given))
    pd.testing.assert_frame_equal(read_table(tmp_path / "wide.csv"), table, check_column_type=False)
    assert len(passes) < 10


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
def test_a_named_encoding_serves_json_too(encoding, tmp_path):
    (path := tmp_path / "table").write_text(TABLE.to_json(orient="records", lines=True), encoding)
    assert read_table(path, encoding=encoding)["town"].tolist() == TABLE["town"].tolist()
