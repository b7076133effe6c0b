import numpy as np
import pytest

from swat_tf import data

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
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "row index": ",width,mass,label\n0,1.5,20,pear\n1,0.25,-3,apple\n2,4,1e3,pear\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_spreadsheets_forms_read_as_the_clean_one(tmp_path, form):
    table = load(tmp_path, SAME_TABLE[form])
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
        (CLEAN.replace("1000", '"1,000"'), "row 4: column 'mass' holds '1,000'"),
        ("a;label\n1,5;x\n2,5;y\nabc;x\n", "row 4: column 'a' holds 'abc'"),
        ("a;b;label\n0,5;7;x\n1,5;52.000;y\n", "row 3: column 'b' holds '52.000'.*thousands"),
        ("a;label\n7;x\n52.000;y\n", "row 3: column 'a' holds '52.000'.*thousands"),
        (CLEAN.replace("1000", "1,000"), "row 4: column 4 has a value but no name"),
        (CLEAN + "5.75,1017,\n", "row 5: column 'label' is empty"),
        (CLEAN + "5.75,1017,Total\n", "row of totals"),
        (CLEAN + "1,1,Pear\n", "almost alike"),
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


def test_other_encodings_are_named(tmp_path):
    with pytest.raises(ValueError, match="UTF-8"):
        load(tmp_path, CLEAN, "utf-16")
