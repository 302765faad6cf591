import copy
import gzip
import io
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.data.tables import parsing, sources

HEAD = "width,height,weight,label\n"
BODY = "1.5,2.25,1200.5,cat\n-0.125,3,15000,dog\n4.75,0.5,980,cat\n2,1.125,2500.25,bird\n"
CLEAN = HEAD + BODY
X = np.float32([[1.5, 2.25, 1200.5], [-0.125, 3, 15000], [4.75, 0.5, 980], [2, 1.125, 2500.25]])


@pytest.fixture(params=["whole", "blocks"])
def read(request, tmp_path, monkeypatch):
    """However the rows are cut into blocks, they must give the same arrays and the same errors."""
    if request.param == "blocks":
        monkeypatch.setattr(sources, "_BLOCK_LENGTH", 24)
        monkeypatch.setattr(sources, "_BLOCK_LINES", 13)

    def read(content, *args, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return nbt.read_table(path, *args, **options)

    return read


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


def european(text, delimiter=";"):
    return text.replace(",", delimiter).replace(".", ",")


FORMS = {
    "clean": lambda t: t,
    "semicolons": lambda t: t.replace(",", ";"),
    "tabs": lambda t: t.replace(",", "\t"),
    "spaces": lambda t: t.replace(",", " "),
    "bars": lambda t: t.replace(",", "|"),
    "aligned": lambda t: each_line(t, lambda s: "".join(f"{c:>9}" for c in s.split(",")) + " "),
    "space after comma": lambda t: t.replace(",", ", "),
    "spaces around": lambda t: t.replace(",", " , "),
    "decimal commas": european,
    "decimal commas, tabs": lambda t: european(t, "\t"),
    "decimal commas, spaces": lambda t: european(t, " "),
    "decimal commas, quotes": lambda t: each_line(european(t, '","'), lambda s: f'"{s}"'),
    "quotes": lambda t: each_line(t.replace(",", '","'), lambda s: f'"{s}"'),
    "title": lambda t: "Animals of 2024\n\n" + t,
    "title over spaces": lambda t: "What we found in spring 2024\n" + t.replace(",", " "),
    "padded title": lambda t: "Animals,,,\n,,,\n" + t,
    "sep line": lambda t: "sep=;\n" + european(t),
    "blank rows": lambda t: "\n" + t.replace("\n", "\n\n  \n"),
    "rows of delimiters": lambda t: t.replace("\n", "\n,,,\n"),
    "trailing delimiter": lambda t: t.replace("\n", ",\n"),
    "empty first column": lambda t: each_line(t, lambda s: "," + s),
    "no last line end": str.rstrip,
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "crlf, spaces, blank rows": lambda t: t.replace(",", " ").replace("\n", " \r\n\r\n"),
    "crlf, title, quotes": lambda t: "Title\r\n" + t.replace("cat", '"cat"').replace("\n", "\r\n"),
    "mixed line ends": lambda t: t.replace("\n", "\r\n", 1).replace("dog\n", "dog\r"),
    "cr": lambda t: t.replace("\n", "\r"),
    "true minus": lambda t: t.replace("-", "−"),
    "exponents": lambda t: t.replace("15000", "1.5E+04").replace("0.5,980", ".5,+98e1"),
    "bom": lambda t: t.encode("utf-8-sig"),
    "utf-16": lambda t: t.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda t: t.encode("utf-16-be"),
    "utf-32": lambda t: t.encode("utf-32"),
    "gzip": lambda t: gzip.compress(t.encode()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("text, target", [(CLEAN, "label"), (CLEAN, -1), (BODY, -1)])
def test_every_form_gives_the_clean_files_arrays(read, form, text, target):
    table = read(FORMS[form](text), target)
    assert_array_equal(table.X, X, strict=True)
    assert_array_equal(table.y, np.int64([1, 2, 1, 0]), strict=True)
    assert table.classes == ["bird", "cat", "dog"]
    if text is CLEAN:
        assert (table.columns, table.targets) == (["width", "height", "weight"], ["label"])


@pytest.mark.parametrize(
    "text",
    [
        "-0.58,1.14 | 0,1\n2,3.5 | 1,0\n",
        "-0.58,1.14|0,1\r\n\r\n2,3.5|1,0",
        "-0.58,1.14,|,0,1\n2,3.5,|,1,0\n",
        "-0.58 1.14 | 0 1\n2 3.5 | 1 0\n",
        "-0.58\t1.14\t|\t0\t1\n2\t3.5\t|\t1\t0\n",
        "-0,58;1,14 | 0;1\n2;3,5 | 1;0\n",
        '"-0.58","1.14 | 0","1"\n"2","3.5 | 1","0"\n',
        "Title\n\na,b | no,yes\n-0.58,1.14 | 0,1\n2,3.5 | 1,0\n",
        "2 inputs | 2 outputs\n-0.58,1.14 | 0,1\n2,3.5 |1,0\n",
        "2 inputs | 2 outputs\n-0.58 1.14 | 0 1\n2 3.5 | 1 0\n",
        "a,b,no,yes\n-0.58,1.14 | 0,1\n2,3.5 | 1,0\n",
    ],
)
def test_targets_stand_behind_a_bar(read, text):
    features, targets = read(text)
    assert_array_equal(features, np.float32([[-0.58, 1.14], [2, 3.5]]), strict=True)
    assert_array_equal(targets, np.float32([[0, 1], [1, 0]]), strict=True)


MANY = "".join(f"{row},{row % 7},{'ab'[row % 2]}\n" for row in range(300))


@pytest.mark.parametrize(
    "text, options, message",
    [
        (CLEAN.replace("0.5,980", "x,980"), {}, r"line 4, column 2 \('height'\): 'x' is not a num"),
        (CLEAN.replace("980", "NaN"), {"target": 2}, "line 4, column 3 .*target is missing"),
        (CLEAN.replace("980", "inf"), {}, "line 4, column 3 .*inf"),
        (CLEAN.replace("980", "1e39"), {}, "line 4, column 3 .*range of float32"),
        (CLEAN.replace("980", "9_80"), {}, "line 4, column 3 .*not a number"),
        (CLEAN.replace("980", "9\x0080"), {}, "line 4: .*NUL"),
        (CLEAN.replace("980", '"1,980"'), {}, "line 4, column 3 .*thousands=','"),
        (CLEAN.replace("980", "1,980"), {}, "line 4, column 5: the row ends after cell 5"),
        (CLEAN.replace("1.5,", "7,1.5,"), {}, "line 2, column"),
        (CLEAN.replace(",bird", ""), {}, "line 5, column 4: the row ends after cell 3"),
        (CLEAN.replace("bird", ""), {}, "line 5, column 4 .*label is missing"),
        (CLEAN.replace("bird", "Cat"), {}, "line 5, column 4 .*nearly the label 'cat'"),
        (CLEAN.replace("bird", "Total"), {}, r"line 5, column 4 .*skip_lines=\[5\]"),
        (CLEAN.replace("dog", '"dog'), {}, "line 3: .*quote"),
        (CLEAN.replace("dog", '"dog').replace("bird", 'bird"'), {}, "line 3, .*line break"),
        (CLEAN + CLEAN, {}, "line 6, column 1 .*'width' is not a number"),
        (CLEAN, {"classes": ["cat", "dog"]}, "line 5, column 4 .*'bird' is not among"),
        (european(CLEAN).replace("4,75", "4.75"), {}, "line 4, column 1 .*decimal mark is ','"),
        ("Title\r\n\r\n" + CLEAN.replace("980", "x"), {}, "line 6, column 3"),
        (MANY + "1,x,a\n", {}, "line 301, column 2: 'x' is not a number"),
        # A faulty first row is neither a header nor a title.
        (BODY.replace("2.25", "x"), {}, "line 1, column 2: 'x' is not a number"),
        (HEAD + BODY.replace("2.25", "x"), {}, "line 2, column 2: 'x' is not a number"),
        (BODY.replace(",1200.5,cat", ""), {}, "line 1, column 3: the row ends"),
        ("1;2;3;cat\n" + BODY, {}, "line 1, column"),
        ("1 x 3\n1 2 3 4\n5 6 7 8\n", {}, "line 1, column"),
        ("1.5 x\n1 2 3 4\n5 6 7 8\n", {}, "line 1, column 1: .*does not fit"),
        ("kind,a,b\ncat\ndog,1,2\ncat,3,4\n", {"target": 0}, "line 2, column 2: the row ends"),
        (HEAD + "note\n" + BODY, {"header": True}, "line 2, column 2: the row ends"),
        ("x,cat\n1,dog\n2,cat\n", {}, "line 1, column 1: 'x' is not a number"),
        (HEAD + "cm,cm,kg,\n" + BODY, {}, r"line 2, column 1: .*skip_lines=\[2\]"),
        (CLEAN, {"header": False}, "line 1, column 1: 'width' is not a number"),
        # A header of numbers is not data.
        ("0,1,2\n.5,.25,.75\n.1,.2,.3\n", {}, "line 1, .*header=True or header=False"),
        ("0,1,2,3\n0,0,5,13\n0,0,0,12\n", {}, "line 1, .*header=True or header=False"),
        ("2019,2020,2021\n.5,.25,.75\n", {}, "line 1, .*header=True or header=False"),
        ("400,410,kind\n" + MANY, {}, "line 1, column 3: .*header=True or header=False"),
        # These could be read in two ways.
        ("a;b\n1,234;1\n980;0\n", {}, "line 2, column 1 .*thousands=',' or decimal=','"),
        ("a;b\n980;1\n1.234;0\n", {}, "line 3, column 1 .*thousands='.' or decimal='.'"),
        (MANY.replace(",", ";") + "1.234;1;a\n", {}, "line 301, column 1: '1.234' may be"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "line 1, column 3: there are 2 names"),
        ('"a" "b"\n"1" 0.5 7\n"2" 1.5 8\n', {}, "line 1, column 3: there are 2 names"),
        ("size\n1,5\n2,25\n", {}, "line 2, column 1: .*decimal=','"),
        ("a,b\n1,12 kg\n2,15 kg\n", {}, "line 2, column 2 .*neither a number nor"),
        ("a,b\n1,5%\n2,7\n", {}, "line 3, column 2 .*'7' is not in the unit"),
        ("a\tb\n980\t1\n1.234\t0\n", {}, "line 3, column 1 .*thousands='.' or decimal='.'"),
        ("1,2 | 0,1\n1,2 | 0,1\n1 | 2,0,1\n", {}, "line 3, column 3: .*bar after 1"),
        ("1,2 | 0,1\n1,2 | 0,1\n1,2,0,1\n", {}, "line 3, column 3: .*no bar"),
        ("1,2,a\n1,2,b\n1,b\n", {"target": 0, "ignore": 2}, "line 3, column 3: the row ends"),
        (CLEAN.replace("bird", "bär").encode("cp1252"), {}, "line 5: character 18 .*encoding="),
        (b"PK\x03\x04\x14\x00", {}, "workbook"),
        (b"\xd0\xcf\x11\xe0\x00\x00", {}, "not text.*xlsx"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "damaged"),
        ("", {}, "empty"),
        (HEAD, {}, "no rows below"),
        (CLEAN, {"target": "lable"}, r"no column has that name.*\['label'\]"),
        (CLEAN, {"target": 4}, "4 columns"),
        (BODY, {"target": "label"}, "no header"),
        ("a,a,b\n1,2,3\n", {"target": "a"}, r"columns at \[0, 1\]"),
    ],
)
def test_a_fault_is_named_with_its_place(read, text, options, message):
    with pytest.raises(nbt.DataError, match=r"table\.csv.*" + message):
        read(text, **{"target": -1, **options})


@pytest.mark.parametrize(
    "text, options, expected",
    [
        ("a;b\n1,234;1\n", {"decimal": ","}, [[1.234, 1]]),
        ("a;b\n1,234;1\n", {"thousands": ","}, [[1234, 1]]),
        ("a;b\n1.234,5;1\n", {"thousands": "."}, [[1234.5, 1]]),
        ("a;b\n1\xa0234,5;1 000\n", {"thousands": " "}, [[1234.5, 1000]]),
        ("a;b\n1,234;0,5\n", {}, [[1.234, 0.5]]),
        ("size\n1,5\n2\n", {"decimal": ","}, [[1.5], [2]]),
        ("size\n1,5\n2,7\n", {"header": False}, [[1, 5], [2, 7]]),
        ("size\n1.5\n2\n", {}, [[1.5], [2]]),
        ("0,1\n.5,.25\n", {"header": True}, [[0.5, 0.25]]),
        ("0,1,2,3\n4,5,6,7\n", {}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("0,0\n0,1\n1,0\n", {}, [[0, 0], [0, 1], [1, 0]]),
        ("a,b\ncm,kg\n1,2\nend\n", {"skip_lines": [2, 4]}, [[1, 2]]),
        ("9,9\n8,8\n1,2\n", {"skip_lines": 2}, [[1, 2]]),
        ("9,9\n8,8\n1,2\n", {"skip_lines": np.int64(2)}, [[1, 2]]),
        ("9,9\n8,8\n1,2\n", {"skip_lines": np.arange(1, 3)}, [[1, 2]]),
        ("a,b\n1,\nNA,4\n5,6\n", {"missing": -1}, [[1, -1], [-1, 4], [5, 6]]),
        ("1,,\n2,3,4\n", {"missing": np.nan}, [[1, np.nan, np.nan], [2, 3, 4]]),
        ("a,b\nTrue,1\nFalse,2\n", {}, [[1, 1], [0, 2]]),
        ("1:2\n3:4\n", {"delimiter": ":"}, [[1, 2], [3, 4]]),
        ("Größe,b\n1,2\n".encode("cp1252"), {"encoding": "cp1252"}, [[1, 2]]),
        ('id,a,note\nx,1,"two\nlines, 3"\ny,2,\n', {"ignore": ["id", -1]}, [[1], [2]]),
        ("b,c,a\n1,x,2\n", {"features": ["a", "b"]}, [[2, 1]]),
        ("Made,2024-01-05\nRows,2\n\na,b,c\n1,2,3\n4,5,6\n", {}, [[1, 2, 3], [4, 5, 6]]),
    ],
)
def test_options_settle_what_the_file_does_not(read, text, options, expected):
    table = read(text, **options)
    assert_array_equal(table.X, np.float32(expected), strict=True)
    assert table.y is None


@pytest.mark.parametrize(
    "text, options, message, way_out, expected",
    [
        ("n,Total\nx,1\ny,3\nTotal,4\n", {"ignore": 0}, "line 4", {"skip_lines": [4]}, [[1], [3]]),
        ("n,a\nx,1\nMean,1\nSD,0\n", {"ignore": 0}, "line 3", {"skip_lines": [3, 4]}, [[1]]),
        (",a\nAllen,1\nAll,1\n", {}, "line 3.*sum up", {"skip_lines": [3]}, [[1]]),
        (",a\n0,1.5\n1,2\n0,3\n", {}, "column 1.*index", {"ignore": 0}, [[1.5], [2], [3]]),
        (",a\n0.5,2\n", {}, "column 1.*index", {"features": [0, 1]}, [[0.5, 2]]),
        ("0\n5.5\n2.0\n", {}, "line 1.*header=", {"header": True}, [[5.5], [2]]),
        ("0,1\n4,0.5\n", {}, "line 1.*header=", {"header": True}, [[4, 0.5]]),
        ("0,1,2\n5,2,1\n", {}, "line 1.*header=", {"header": True}, [[5, 2, 1]]),
        ("0,1,2,3\n4,9,1,7\n", {}, "line 1.*header=", {"header": True}, [[4, 9, 1, 7]]),
        ("None,None\n1,2\n", {}, "line 1.*like data", {"skip_lines": 1}, [[1, 2]]),
        ("-,cat\n2,dog\n", {"target": 1}, "line 1.*like data", {"skip_lines": 1}, [[2]]),
        ("n\n1,234.5\n", {}, "line 2.*thousands", {"delimiter": ";", "thousands": ","}, [[1234.5]]),
        ("n\n1 234\n", {}, "line 2.*thousands", {"delimiter": ";", "thousands": " "}, [[1234]]),
        ("1,5, 2,5\n", {}, "line 1.*in and between", {"delimiter": ","}, [[1, 5, 2, 5]]),
        ('"a,b"\n"1,5"\n', {}, "line 2.*two numbers", {"decimal": ","}, [[1.5]]),
        ("a,b;;\n1,5;;\n", {}, "line 2.*two numbers", {"decimal": ","}, [[1.5]]),
        ("1,5\t2 | 0,1\n3\t4 | 1,0\n", {}, "column 3.*two", {"decimal": ","}, [[1.5, 2], [3, 4]]),
        ("1,5\n2,25\n", {}, "line 1.*two numbers or one", {"decimal": ","}, [[1.5], [2.25]]),
        ("1,07\n", {}, "line 1.*two numbers or one", {"header": False}, [[1, 7]]),
        ("0,1\n5,7\n9,4\n3,8\n", {}, "line 1.*header=", {"header": True}, [[5, 7], [9, 4], [3, 8]]),
        ("3,8,20\n.5,.1,.2\n", {}, "line 1.*header=", {"header": True}, [[0.5, 0.1, 0.2]]),
        (
            "a,b\n1,5\n2,1\n4,2\n7,8\n",
            {},
            "line 5.*sum",
            {"skip_lines": [5]},
            [[1, 5], [2, 1], [4, 2]],
        ),
        (
            "a,b\n1,5\n2,1\n4,2\n7,8\n",
            {},
            "line 5.*sum",
            {"skip_lines": []},
            [[1, 5], [2, 1], [4, 2], [7, 8]],
        ),
        ("a,w\n1,5kg\n", {"target": 1}, "line 2.*5kg", {"classes": ["5kg"]}, [[1]]),
    ],
)
def test_a_file_with_two_readings_is_asked_about(read, text, options, message, way_out, expected):
    with pytest.raises(nbt.DataError, match=message):
        read(text, **options)
    assert_array_equal(read(text, **options, **way_out).X, np.float32(expected))


def test_a_large_table_is_read_by_pandas_alone(tmp_path, monkeypatch):
    monkeypatch.delattr(parsing.Parser, "_checked_rows")
    values = np.random.default_rng(0).integers(-999, 999, (20_000, 72)) / 8
    path = tmp_path / "large.csv"  # of several blocks
    for joint, head in [(",", ""), (",", "x," * 71 + "y"), (",", "Title\n"), (" | ", "")]:
        np.savetxt(path, values, ",".join(["%g"] * 70) + joint + "%g,%g", header=head, comments="")
        features, targets = nbt.read_table(path, [-2, -1])
        assert_array_equal(np.hstack([features, targets]), values)


def test_codes_keep_their_zeros_where_a_block_has_only_digits(read):
    table = read("code,y\n" + "B7,0.5\nK9,1.5\n" * 10 + "007,2.5\n" * 40, "y")
    assert table.columns == ["code=007", "code=B7", "code=K9"]


def test_a_decimal_comma_may_first_come_late(read):
    table = read(MANY.replace(",", ";") + "0,5;1;a\n", -1)
    assert table.X[-2:].tolist() == [[299, 5], [0.5, 1]]


def test_the_target_decides_the_shape_and_dtype_of_y(read):
    text = "a,b,c\n0.5,2.0,16777217\n1.5,4,0\n"
    assert_array_equal(read(text, "a").y, np.float32([0.5, 1.5]), strict=True)
    assert_array_equal(read(text, "B").y, np.int64([2, 4]), strict=True)
    assert_array_equal(read(text, 2).y, np.int64([16777217, 0]), strict=True)
    assert_array_equal(read(text, ["b"]).y, np.float32([[2], [4]]), strict=True)
    table = read(text, [1, "a"], dtype="float64")
    assert_array_equal(table.y, np.float64([[2, 0.5], [4, 1.5]]), strict=True)
    assert (table.columns, table.targets, table.classes) == (["c"], ["b", "a"], None)


def test_labels(read):
    table = read("1,007\n2,7\n3,NA\n", -1, classes=["NA", "unused", 7, "007"])
    assert (table.y.tolist(), table.classes) == ([3, 2, 0], ["NA", "unused", "7", "007"])
    assert read("1,007\n2,7\n", -1, classes=[7, "007"]).y.tolist() == [1, 0]
    assert read("caf\xe9,1\n cafe\u0301 ,2\na,3\nA,4\n", 0).y.tolist() == [2, 2, 1, 0]
    assert read("1\tclass 1\n2\tclass 2\n", -1).classes == ["class 1", "class 2"]
    assert read("1.5,class 1\n2,class 2\n", -1).classes == ["class 1", "class 2"]
    assert read("400,410,kind\n" + MANY, "kind").columns == ["400", "410"]


def test_what_pandas_and_numpy_write_comes_back_exactly(read):
    values = np.random.default_rng(0).normal(size=(30, 3)) * [1e-20, 1, 1e20]
    frame = pd.DataFrame(values, columns=["a", "b", "c"]).sample(frac=1, random_state=0)
    texts = [frame.to_csv(), frame.to_csv(index=False, sep=";", decimal=",")]
    for delimiter in " ,":
        file = io.StringIO()
        np.savetxt(file, frame, delimiter=delimiter, header=delimiter.join("abc"))
        texts.append(file.getvalue())
    for text in texts:
        table = read(text, dtype="float64")
        assert_array_equal(table.X, frame.to_numpy(), strict=True)
        assert table.columns == ["a", "b", "c"]


@settings(max_examples=150)
@given(
    cell=st.text("0123456789.,eE+-_ xN;\"'%", max_size=5),
    row=st.integers(0, 3),
    column=st.integers(0, 2),
    head=st.sampled_from(["", HEAD]),
)
def test_a_spoilt_cell_is_read_as_python_would_or_refused(cell, row, column, head):
    cells = [line.split(",") for line in BODY.splitlines()]
    cells[row][column] = cell
    try:
        table = nbt.read_table(io.StringIO(head + "\n".join(map(",".join, cells))), -1)
    except nbt.DataError as error:
        assert "line" in str(error)
        return
    expected, written = X.copy(), cell.replace('"', "").strip().strip("'")
    if written.strip():
        expected[row, column] = float(written)
    else:
        expected[row, column] = np.delete(X[:, column], row).mean(dtype=np.float64)
        expected = np.insert(expected, column + 1, np.arange(4) == row, axis=1)
    assert_array_equal(table.X.astype(np.float32), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"decimal": ";"},
        {"delimiter": "::"},
        {"decimal": ",", "thousands": ","},
        {"header": 0},
        {"missing": "NA"},
        {"skip_lines": [0]},
        {"skip_lines": -1},
        {"classes": ["cat", "cat"]},
        {"ignore": "label"},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        nbt.read_table(io.StringIO(CLEAN), "label", **options)


def test_a_table_is_a_pair_that_can_be_copied_and_trained_on():
    table = nbt.read_table(io.BytesIO(CLEAN.encode()), "label")
    assert repr(table) == "Table(X: float32 (4, 3), y: int64 (4,), 3 classes)"
    for other in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert_array_equal(other.X, X)
        assert other.classes == table.classes
    assert table.X.flags.c_contiguous and table.X.flags.writeable
    model = nn.Linear(3, 3)
    optimizer = optim.SGD(model.parameters(), lr=1e-9)
    before = nn.cross_entropy(model(nbt.tensor(X)), table.y).item()
    run = nbt.fit(model, table, loss=nn.cross_entropy, optimizer=optimizer, live=False)
    assert run.history["loss"] == pytest.approx([before], rel=1e-4)
