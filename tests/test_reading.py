"""A file as people save it reads as the clean table, or its fault is named."""

import csv
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ppl_mlp import DataWarning, read_table
from ppl_mlp._internal import limits

CLEAN = "size,kind,price\n1.5,a,10\n2.25,b,20\n3.5,a,30\n4.5,b,45\n"


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", /, **options):
        (tmp_path / "table.csv").write_bytes(text.encode(saved_as))
        return read_table(tmp_path / "table.csv", **options)

    return read


def random_table(rng):
    rows = int(rng.integers(15, 40))
    labels = ["Zürich", "São Paulo", "None", 'the "best"', "a, b", "x;y", "=1+1"]
    table = pd.DataFrame(
        {
            "Größe (m)": (rng.normal(size=rows) * 10 ** rng.integers(0, 6)).round(2) + 0.25,
            "count": rng.integers(-50, 10**6, rows),
            "place": rng.choice(labels, rows).tolist(),
            "day": pd.date_range("2021-03-10", periods=rows, unit="us"),
        }
    )
    table.loc[rng.integers(1, rows, 2), "Größe (m)"] = np.nan
    return table[rng.permutation(table.columns)].round({"Größe (m)": 2})


def in_a_random_dialect(table, rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    separator, decimal = pick(",", ";", "\t", "|"), pick(".", ",")
    marks = str.maketrans({".": decimal, ",": pick("", " ", "'", "," if decimal == "." else ".")})
    dates, gap = (
        pick("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y"),
        pick("", "NA", "?", "n/a", "-"),
    )
    pad, extra = pick("", " "), [""] * pick(0, 2)

    def spelled(value):
        if isinstance(value, float | int):
            return gap if np.isnan(value) else f"{value:,}".translate(marks)
        return value.strftime(dates) if isinstance(value, pd.Timestamp) else pad + value + pad

    rows = [
        [*map(spelled, row), *extra] for row in [table.columns, *table.astype(object).to_numpy()]
    ]
    rows.insert(rng.integers(2, len(rows)), pick([], [""] * 4, rows[0]))
    rows = pick([], [["Survey, first wave"], []], [["Results", "", "", ""]]) + rows
    rows += pick([], [[], ["Source: the office, 2021"]], [[""] * 4] * 3)
    text = io.StringIO()
    style = {
        "quoting": pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
        "lineterminator": pick("\n", "\r\n"),
    }
    csv.writer(text, delimiter=separator, **style).writerows(rows)
    return text.getvalue(), pick("utf-8", "utf-8-sig", "utf-16", "cp1252")


@pytest.mark.parametrize("seed", range(60))
def test_a_random_table_in_a_random_dialect_reads_back_equal(read, seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng)
    pd.testing.assert_frame_equal(read(*in_a_random_dialect(table, rng)), table)


def test_workbooks_and_parquet_read_back_equal(tmp_path):
    table = random_table(np.random.default_rng(0)).replace("=1+1", "sum")
    table.to_parquet(tmp_path / "table.parquet")
    with pd.ExcelWriter(tmp_path / "table.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="empty")
        table.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        book.sheets["data"]["A1"] = "A title"
    for name in ("table.parquet", "table.xlsx"):
        pd.testing.assert_frame_equal(read_table(tmp_path / name), table)


def test_a_workbook_of_two_tables_asks_which(tmp_path):
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        for name in ("a", "b"):
            pd.DataFrame({"x": [1, 2], name: [3, 4]}).to_excel(book, sheet_name=name, index=False)
    with pytest.raises(ValueError, match=r"\['a', 'b'\].*`sheet`"):
        read_table(tmp_path / "two.xlsx")
    assert list(read_table(tmp_path / "two.xlsx", sheet="b")) == ["x", "b"]


@pytest.mark.parametrize(
    "text",
    [
        'size  kind price\n1.5   "a"\t10\n2.25  "b"\t20\n3.5   "a"\t30\n4.5   "b"\t45\n',
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN + "Total,,105\n",
        CLEAN.replace("5,", "5 m²,"),
        CLEAN.replace("5,", "5kg,"),
        CLEAN.replace("0\n", "0.0\n"),
        CLEAN.replace("\n", "\r"),
        "# exported today\n" + CLEAN.replace("3.5,", "# second batch\n3.5,"),
        CLEAN.replace(",10", ",$10").replace(",45", ", $ 45"),
    ],
)
def test_other_forms_of_one_table(read, text):
    pd.testing.assert_frame_equal(read(text), read(CLEAN))


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        (CLEAN.partition("\n")[2], ["column_1", "column_2", "column_3"], 4),
        ("?,a\n1,b\n2,a\n", ["column_1", "column_2"], 3),
        ("a,x\nb,y\na,y\nb,x\n", ["column_1", "column_2"], 4),
        ("kind,tone\nb,y\na,y\n", ["kind", "tone"], 2),
        ("land,2014,2015\nPeru,1.5,2.5\nMali,3.5,4.5\n", ["land", "2014", "2015"], 2),
        (",x,x\n0,1.5,2.5\n1,3.5,4.5\n", ["column_1", "x", "x (2)"], 2),
        ("name\nAnn Lee\nBo Ek\n", ["name"], 2),
        ("times\n2,4\n3,5\n", ["times"], 2),
        ("x,y\n1,\n", ["x", "y"], 1),
    ],
)
def test_the_header_is_found(read, text, columns, rows):
    table = read(text)
    assert (list(table), len(table)) == (columns, rows)


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        (
            CLEAN.replace("3.5", "abc"),
            "'abc' in column 'size', line 4.*`missing`",
            {"missing": "abc"},
        ),
        (CLEAN.replace("3.5,a", "3.5 a"), "line 4 has 2 cells.*`skip`", {"skip": [4]}),
        (CLEAN.replace("3.5", "3,5"), "line 4 has 4 cells", {"skip": [4]}),
        ("x;y\n1,234;1\n2,500;2\n", "column 'x', line 2.*`decimal`", {"decimal": ","}),
        ("d,y\n01/02/2024,1\n03/04/2024,2\n", "line 2.*`day_first`", {"day_first": True}),
        ("d,y\n13/02/2024,1\n14/02/2024,1\n03/14/2024,2\n", "line 4.*day first", {"text": "d"}),
        (
            CLEAN.replace("1.5,a,10", "ell,type,EUR"),
            "lines 1 and 2.*`header`",
            {"header": 1, "skip": 2},
        ),
        (CLEAN.replace("1.5,a,10", "ND,,ND"), "line 2.*`skip`", {"skip": 2}),
    ],
)
def test_a_fault_is_named_with_the_option_that_settles_it(read, text, message, remedy):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert len(read(text, **remedy)) >= 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("x,y\n", "no rows"),
        ("\0\1\2", "no workbook"),
        ("PK\3\4", "Cannot read"),
        ("PAR1", "Cannot read"),
        (CLEAN.replace("b,20", '"b,20'), "line 3 has a quotation mark"),
    ],
)
def test_what_is_no_table_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_labels_that_look_missing_stay_unless_numbers_are_missing_so(read):
    assert read("x,region\n1,NA\n2,None\n")["region"].tolist() == ["NA", "None"]
    assert read("x,sex\nNA,NA\n2,None\n3,f\n")["sex"].isna().tolist() == [True, False, False]


def test_a_loggers_marker_is_pointed_out(read):
    text = "x,y\n" + "1.5,2\n-200,3\n-200.0,4\n" * 2
    with pytest.warns(DataWarning, match="-200.*`missing`"):
        read(text)
    assert read(text, missing=-200)["x"].isna().sum() == 4


def test_lines_left_out_are_listed(read):
    assert "lines 1, 7." in read(f"Prices\n{CLEAN}Total,,105\n").attrs["notes"][0]


def test_too_large_a_file_is_refused_by_its_unpacked_size(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = 1, 2
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(ValueError, match="17,179,869,184 cells"):
        read_table(tmp_path / "far.xlsx")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", "0" * 10**6)
    monkeypatch.setattr(limits, "FILE_BYTES", 10**5)
    with pytest.raises(ValueError, match="Export fewer rows"):
        read_table(tmp_path / "packed.xlsx")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("grade,x\ngood,1\naverage,3\n", 2),
        ("grade,x\ngood,1\n\nbad,\ngood,\n", 3),
        ("order,x\n#1,2\n#2,3\n#3,\n", 3),
        ('times\n10\n""\n20\n', 3),
        ("land,x\nPeru,1\nSubtotal,1\nMali,2\n\nSource: World Bank, 2020\n", 2),
        ("land,x\nPeru,1\nMali,2\nTotal (2),3\n", 2),
        ("sample,400,410\na,1.5,2.5\nb,3.5,4.5\n", 2),
    ],
)
def test_only_rows_of_data_are_kept_and_all_of_those(read, text, rows):
    assert len(read(text)) == rows


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("price,town\n$12,x\n€15,y\n", [12, 15]),
        ("engine size\n1.5\n2.5\n", [1.5, 2.5]),
        ("w\n5 kg\n6 kg\n7\n", [5, 6, 7]),
        ("v,x\n1.2.10,1\n1.3.11,2\n", ["1.2.10", "1.3.11"]),
    ],
)
def test_short_files(read, text, values):
    assert read(text).iloc[:, 0].tolist() == values


@pytest.mark.parametrize(
    "cells", [["3 kg", "4 kg", "5 kg", "unknown"], ["12%", "20%", "15"], ["24-01-05", "24-02-07"]]
)
def test_doubtful_cells_are_refused(read, cells):
    with pytest.raises(ValueError, match=r"column 'x', line \d"):
        read("x,y\n" + "".join(f"{cell},1\n" for cell in cells))
