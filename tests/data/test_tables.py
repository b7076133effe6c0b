import contextlib
import datetime

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from PIL import Image

from swat_tf import data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "width,mass,label\n1.5,20,pear\n0.25,-3,apple\n4,1000,pear\n"
X = [[1.5, 20], [0.25, -3], [4, 1000]]


def load(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    return data.load(tmp_path / "table.csv", **options)


SAME_TABLE = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons with decimal points": CLEAN.replace(",", ";").replace("1.5", "1.500"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n  \n"),
    "title": "Fruit; 2024\n\n" + CLEAN,
    "padded title": '"Fruit, by mass",,\n,,\n' + CLEAN,
    "title in two cells": "Target,2024\n" + CLEAN,
    "notes": "# Source: an orchard\nYear,2024\nPicker,Ann\nRows,3\nUnit,g\n" + CLEAN,
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "Markdown fence": f"```csv\n{CLEAN}```\n",
    "thousands commas": CLEAN.replace("1000", '"1,000"'),
    "thousands points": CLEAN.replace(",", "\t").replace(".", ",").replace("1000", "1.000"),
    "thousands spaces": CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1\u202f000,0"),
    "minus sign": CLEAN.replace("-3", "−3"),
    "negative in brackets": CLEAN.replace("-3", "(3)"),
    "full-width digits": CLEAN.replace("20", "\uff12\uff10"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "row index": ",width,mass,label\n0,1.5,20,pear\n1,0.25,-3,apple\n2,4,1e3,pear\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_spreadsheets_forms_read_as_the_clean_one(tmp_path, form):
    assert_clean(load(tmp_path, SAME_TABLE[form]))


def assert_clean(table):
    np.testing.assert_array_equal(table.train[0], np.float32(X), strict=True)
    assert table.train[1].tolist() == [1, 0, 1]
    assert (table.class_names, table.feature_names) == (("apple", "pear"), ("width", "mass"))
    assert (table.bounds, table.test, table.public) == (None, None, False)


def test_a_test_file_follows_the_training_files_columns_and_classes(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN)
    (tmp_path / "test.csv").write_text("id,label,Mass,width\n7,pear,2,1\n")
    together = data.load(tmp_path, test_only=True)
    alone = data.load(tmp_path / "test.csv", class_names=["apple", "pear"], feature_columns=["width", "mass"])
    for x, y in (together.evaluation, alone.evaluation):
        assert (x.tolist(), y.tolist()) == ([[1, 2]], [1])


def test_named_columns_and_numbers_as_labels(tmp_path):
    table = load(tmp_path, "id,kind,a\nk1,2,0.5\n\nk2,0,1\n", label_column="kind", ignore_columns=["id"])
    assert (table.train[0].tolist(), table.train[1].tolist(), table.num_classes) == ([[0.5], [1]], [2, 0], 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("label", "kind"), "label_column.*'kind'"),
        (CLEAN.split("\n", 1)[1], "must name the columns"),
        (CLEAN.replace("-3", ""), "row 3: column 'mass' is empty"),
        ("Title\n\n" + CLEAN.replace("-3", "3 kg"), "row 5: column 'mass' holds '3 kg'"),
        (CLEAN.replace("-3", "inf"), "row 3: column 'mass' holds 'inf'"),
        (CLEAN.replace("1000", '"1,00"'), "row 4: column 'mass' holds '1,00'"),
        ("a,label\nn/a,x\nn/a,y\n3,x\n", "row 2: column 'a' holds 'n/a'"),
        ("a,label\nTRUE,x\nFALSE,y\nmaybe,x\n", "row 4: column 'a' holds 'maybe'"),
        ("a,label\n1,x\nTRUE,y\n2.5,x\n7,x\n", "row 3: column 'a' holds 'TRUE'"),
        ("day,label\n20240102,x\n20240103,y\n", "row 3: column 'day' holds '20240103'. float32"),
        ("a,,label\n1,2,y\n3,4,n\n", "row 2: column 2 has a value but no name"),
        ("a;label\n1,5;x\n2,5;y\nabc;x\n", "row 4: column 'a' holds 'abc'"),
        ("a;label\n7;x\n1,234;y\n", "row 3: column 'a' holds '1,234'.*thousands"),
        ("a\tlabel\n640\tx\n52.000\ty\n", "row 3: column 'a' holds '52.000'.*thousands"),
        ("a;label\n7;x\n52.000;y\n", "row 3: column 'a' holds '52.000'.*thousands"),
        (CLEAN.replace("1000", "1,000"), "row 4: column 4 has a value but no name"),
        (CLEAN + "5.75,1017,\n", "row 5: column 'label' is empty"),
        (CLEAN + "5.75,1017,Total\n", "row of totals"),
        (CLEAN + "1,1,pear.\n", "almost alike"),
        (CLEAN + "1,1,#N/A\n", "looks missing"),
        ("a,label\n1,0\n2,1\n3,NA\n", "row 4.*other labels are numbers"),
        ("a,label\n1,0.5\n", "whole number"),
        ("a,a,label\n1,2,x\n", "several columns named 'a'"),
        ("x,y,kind\n1,2,0\n", "label_column"),
        ("a,label\n", "no examples"),
        ("", "no table"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "cell",
    [
        *("$1200.50", "12 €", "EUR 40", "-£3", "15%", "3 kg", "21.5°C", "1h 30m", "<0.5"),
        *("2024-01-03", "3.1.2024", "01/03/24 10:00", "3 Jan 2024", "Jan-24", "10:30"),
    ],
)
def test_amounts_and_dates_become_categories_only_on_request(tmp_path, cell):
    text = f"a,label\n{cell},x\n{cell},y\n"
    with pytest.raises(ValueError, match=r"row 2: column 'a' holds .*`text_columns`"):
        load(tmp_path, text)
    assert load(tmp_path, text, text_columns=["a"]).train[0]["a"].tolist() == [cell, cell]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["pêche", "Müller", "São Paulo", "Århus", "€ zone", "±°µ§"])
def test_encodings(tmp_path, encoding, word):
    with pytest.warns(match="as windows-1252") if encoding == "cp1252" else contextlib.nullcontext():
        table = load(tmp_path, f"Größe;label\n1,5;{word}\n2;{word}\n", encoding)
    assert (table.feature_names, table.class_names) == (("Größe",), (word,))


def write_workbook(path, **pages):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in pages.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number + 1, 1, row)
    return path


def test_other_formats_read_as_the_clean_file(tmp_path):
    frame = pd.DataFrame(
        {"width": [1.5, 0.25, 4], "mass": [20, -3, 1000], "label": ["pear", "apple", "pear"]}
    )
    rows = [["Fruit", 2024], [], list(frame), *frame.to_numpy().tolist()]
    assert_clean(data.load(write_workbook(tmp_path / "a.xlsx", empty=[], fruit=rows)))
    frame.astype({"label": "category"}).set_axis([7, 2, 5]).to_parquet(tmp_path / "a.parquet")
    assert_clean(data.load(tmp_path / "a.parquet"))
    for separator in "\t ":
        frame.to_csv(tmp_path / "a.txt", sep=separator, index=False)
        assert_clean(data.load(tmp_path / "a.txt"))


def test_a_workbooks_cells_keep_their_kinds_and_row_numbers(tmp_path):
    rows = [["a", "code", "ok", "day", "label"], [1.234, "007", True, datetime.date(2024, 1, 3), False]]
    path = write_workbook(tmp_path / "a.xlsx", first=[*rows, [640, 12, False, 5, True]], second=rows)
    with pytest.warns(UserWarning, match="sheet 'first'.*left out 'second'"):
        table = data.load(path, text_columns=["code"], ignore_columns=["day"])
    assert table.train[0].to_dict("list") == {
        "a": [np.float32(1.234), 640],
        "code": ["007", "12"],
        "ok": [1, 0],
    }
    assert table.class_names == ("False", "True")
    with pytest.raises(ValueError, match="row 3: column 'day' holds '2024-01-03'"):
        data.load(write_workbook(path, first=rows))


@pytest.mark.parametrize(
    ("values", "message"),
    [([1.5, None], "row 2: column 'a' is empty"), ([1, 2**24 + 1], "float32"), ([[1], [2]], "neither")],
)
def test_a_doubtful_parquet_column_is_named(tmp_path, values, message):
    pd.DataFrame({"a": values, "label": [0, 1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path / "a.parquet")


@pytest.mark.filterwarnings("ignore:Read .* text")
@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv"])
def test_a_corrupt_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04\x81\x8d\xff")
    with pytest.raises(ValueError, match=name):
        data.load(tmp_path / name)


def test_a_title_above_two_columns(tmp_path):
    assert load(tmp_path, "Fruit,2024\nmass,label\n3,a\n").train[0].tolist() == [[3]]


def test_a_comma_that_nothing_settles_is_read_as_thousands_with_a_note(tmp_path):
    with pytest.warns(UserWarning, match="'52,000' was read as a thousands"):
        assert load(tmp_path, 'a,label\n"52,000",x\n640,y\n').train[0].tolist() == [[52000], [640]]


def test_another_column_or_part_settles_the_decimal_mark(tmp_path):
    (tmp_path / "train.tsv").write_text("a\tb\tlabel\n1.234\t0,5\tx\n")
    assert data.load(tmp_path, feature_columns=["a"]).train[0].tolist() == [[1234]]
    (tmp_path / "test.tsv").write_text("a\tb\tlabel\n2.500\t1\tx\n")
    assert data.load(tmp_path).test[0].tolist() == [[2500, 1]]


def test_text_features_give_a_dataframe(tmp_path):
    text = (
        "Title\nage,city,zip,member,label\n30, Ko\u0308ln ,007,TRUE,a\n\n41.5,,12,false,b\n9,None,12,true,a\n"
    )
    table = load(tmp_path, text, text_columns=["ZIP"])
    expected = {
        "age": np.float32([30, 41.5, 9]),
        "city": ["Köln", "", "None"],
        "zip": ["007", "12", "12"],
        "member": np.float32([1, 0, 1]),
    }
    pd.testing.assert_frame_equal(table.train[0], pd.DataFrame(expected), check_index_type=True)
    assert (table.feature_names, table.input_shape, table.bounds) == (tuple(expected), (4,), None)
    assert str(table) == "3 examples of 4 values: a 2, b 1."


def test_a_columns_kind_is_decided_across_the_parts(tmp_path):
    (tmp_path / "train.csv").write_text("grade,label\nA,x\nB,y\nC,x\n01,y\n")
    (tmp_path / "test.csv").write_text("grade,label\n01,x\n")
    assert data.load(tmp_path, test_only=True).test[0]["grade"].tolist() == ["01"]
    (tmp_path / "train.csv").write_text("grade,label\n1,x\n")
    (tmp_path / "test.csv").write_text("grade,label\nA,x\nB,y\n")
    with pytest.raises(ValueError, match=r"test\.csv, row 2: column 'grade' holds 'A'"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", [1, 2, 3]),
        ("CustomerID", [90210001, 5, 17]),
        ("line", range(1, 21)),
        ("email", [f"user{number}@example.com" for number in range(20)]),
    ],
)
def test_an_id_is_left_out_unless_it_is_asked_for(tmp_path, name, values):
    text = f"{name},a,label\n" + "".join(f"{value},0.5,x\n" for value in values)
    with pytest.warns(UserWarning, match=f"Left out column '{name}'"):
        assert load(tmp_path, text).feature_names == ("a",)
    text = text.replace("90210001", "9")
    assert load(tmp_path, text, feature_columns=[name, "a"]).input_shape == (2,)


def test_features_that_resemble_ids_are_kept(tmp_path):
    text = "shop_id,paid,index,town,label\n1,1,0.5,Rome,x\n1,2,1.5,Oslo,y\n"
    assert load(tmp_path, text).feature_names == ("shop_id", "paid", "index", "town")


@pytest.mark.parametrize(
    ("labels", "given", "y", "names"),
    [
        ("2020 2019", None, [1, 0], ("2019", "2020")),
        ("1000 200", None, [1, 0], ("200", "1000")),
        ("7 9.0", None, [7, 9], None),
        (" ".join(map(str, range(1, 200))), None, list(range(1, 200)), None),
        ("2020", ["2019", "2020"], [1], ("2019", "2020")),
        ("1 2", ["1", "2", "3+"], [0, 1], ("1", "2", "3+")),
        ("TRUE FALSE true", None, [1, 0, 1], ("False", "True")),
        ("Yes NO yes", ["yes", "no"], [0, 1, 0], ("yes", "no")),
        ("a A", ["A", "a"], [1, 0], ("A", "a")),
    ],
)
def test_class_numbers(tmp_path, labels, given, y, names):
    table = load(tmp_path, "a,label\n" + "".join(f"1,{each}\n" for each in labels.split()), class_names=given)
    assert (table.train[1].tolist(), table.class_names) == (y, names)


@pytest.mark.parametrize(("y", "expected"), [([412, 999], [412, 999]), ([2020, 2019], [1, 0])])
def test_arrays_keep_sparse_class_numbers_but_not_years(tmp_path, y, expected):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), y=y)
    assert data.load(tmp_path / "a.npz").train[1].tolist() == expected


def test_labels_that_differ_in_case_are_one_class_across_the_parts(tmp_path):
    (tmp_path / "train.csv").write_text("a,label\n1,Yes\n1,yes \n1,no\n1,yes\n")
    (tmp_path / "test.csv").write_text("a,label\n1,YES\n")
    with pytest.warns(UserWarning, match="'Yes' was read as 'yes'"):
        table = data.load(tmp_path)
    assert table.class_names == ("no", "yes")
    assert (table.train[1].tolist(), table.test[1].tolist()) == ([1, 1, 0, 1], [1])


def test_a_validation_file_stands_in_for_test_or_is_named(tmp_path):
    (tmp_path / "train.csv").write_text("a,label\n1,x\n")
    (tmp_path / "val.csv").write_text("a,label\n2,x\n")
    assert data.load(tmp_path).test[0].tolist() == [[2]]
    for text, left_out, expected in (("a,label\n3,x\n", "val.csv", 3), ("a,b\n3,4\n", "test.csv", 2)):
        (tmp_path / "test.csv").write_text(text)
        with pytest.warns(UserWarning, match=f"left out {left_out}"):
            assert data.load(tmp_path).test[0].tolist() == [[expected]]


def test_a_list_of_files_beside_images_is_no_table(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name / "a.png")
    (tmp_path / "train.txt").write_text("cat/a.png 0\ndog/a.png 1\n")
    assert data.load(tmp_path).class_names == ("cat", "dog")
