"""What read_table makes of categories, dates, amounts and gaps, and reading with like=."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor.data.tables import encoding

SALES = """\
order_id,customer,shop,day,price,discount,weight,returned
101,"Ash, A",north,2023-01-15,"$1,250.50",12%,2.5,no
102,"Birch, B",south,2023-06-02,$80.00,0%,,yes
103,"Cedar, C",north,2023-11-30,$15.25,5%,1.5,no
104,"Dogwood, D",,2024-02-29,($20.00),2.5%,#DIV/0!,no
105,"Elm, E",east,2024-03-04,$999.99,50%,5,yes
"""


def read(text, *args, **options):
    return nbt.read_table(io.StringIO(text), *args, **options)


def named(table):
    return dict(zip(table.columns, table.X.T.tolist(), strict=True))


def column(*cells, name="a", **options):
    """The table of one column, beside a target."""
    rows = "".join(f'"{cell}",{row % 2}\n' for row, cell in enumerate(cells))
    return read(f"{name},y\n{rows}", None if "like" in options else "y", **options)


@pytest.mark.parametrize("digits", [4, 15, 16, 19])
@pytest.mark.parametrize(("form", "power"), [("${:,}.{}", 0), ("({:,}.{} €)", 0), ("{}.{}%", -2)])
def test_an_amount_is_the_float_that_is_nearest_to_it(form, power, digits):
    numbers = np.random.default_rng(0).integers(10 ** (digits - 1), 10**digits, 50, np.uint64)
    parts = [(int(str(n)[:-2]), str(n)[-2:]) for n in numbers]
    table = column(*(form.format(*each) for each in parts), dtype="float64")
    sign = "-" if "(" in form else ""
    assert named(table)["a"] == [float(f"{sign}{a}.{b}e{power}") for a, b in parts]


def test_a_nul_in_a_cell_of_a_frame_is_named():
    frame = pd.DataFrame({"a": ["$1.50", "$2\0$3", *(f"${n}.25" for n in range(9))]})
    with pytest.raises(nbt.DataError, match=r"row 1, .* is not a number"):
        nbt.read_table(frame)


def test_a_messy_table_becomes_numbers():
    table = read(SALES, "returned")
    found = named(table)
    assert list(found) == [
        *("shop=east", "shop=north", "shop=south", "shop missing"),
        *("day", "day year sin", "day year cos", "day week sin", "day week cos"),
        *("price", "discount", "weight", "weight missing"),
    ]
    assert found["shop=north"] == [1, 0, 1, 0, 0] and found["shop missing"] == [0, 0, 0, 1, 0]
    assert found["price"] == pytest.approx([1250.5, 80, 15.25, -20, 999.99])
    assert found["discount"] == pytest.approx([0.12, 0, 0.05, 0.025, 0.5])
    assert found["weight"] == [2.5, 3, 1.5, 3, 5] and found["weight missing"] == [0, 1, 0, 1, 0]
    days = pd.read_csv(io.StringIO(SALES), parse_dates=["day"])["day"]
    elapsed = (days - days[0]).dt.days
    assert_allclose(found["day"], (elapsed - elapsed.mean()) / elapsed.std(ddof=0), 1e-6)
    assert_allclose(found["day week sin"], np.sin(days.dt.day_of_week / 7 * 2 * np.pi), atol=1e-6)
    assert_allclose(found["day year cos"], np.cos(days.dt.day_of_year / 365 * 2 * np.pi), atol=0.04)
    assert (table.y.tolist(), table.classes) == ([0, 1, 0, 0, 1], ["no", "yes"])


def test_the_text_tells_what_was_done_with_each_column():
    lines = [line.split("  ") for line in str(read(SALES, "returned")).splitlines()]
    assert [[cell.strip() for cell in line if cell] for line in lines[2:]] == [
        ["order_id", "id", "101 to 105", "0%", "left out"],
        ["customer", "text", "Ash, A, Birch, B, Cedar, C, … (5)", "0%", "left out"],
        ["shop", "category", "north, south, east", "20%", "one-hot; gaps flagged"],
        [
            *("day", "date", "2023-01-15 to 2024-03-04", "0%"),
            "standardised; sine and cosine of the year, week",
        ],
        ["price", "number", "-20 to 1250.5 $", "0%", "as it is"],
        ["discount", "number", "0 to 0.5", "0%", "divided by 100"],
        ["weight", "number", "1.5 to 5", "40%", "gaps filled with 3 and flagged"],
        ["returned", "category", "no, yes", "0%", "target"],
    ]


def typed():
    frame = pd.read_csv(io.StringIO(SALES), parse_dates=["day"], na_values="#DIV/0!")
    return frame.assign(
        price=[1250.5, 80, 15.25, -20, 999.99], discount=[0.12, 0, 0.05, 0.025, 0.5]
    )


def saved(method, **options):
    file = io.BytesIO()
    getattr(typed(), method)(file, **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize(
    "source",
    [
        typed,
        lambda: typed().convert_dtypes(),
        lambda: typed().astype({"shop": "category", "returned": "category"}),
        lambda: pd.read_csv(io.StringIO(SALES)),
        lambda: saved("to_parquet"),
        lambda: saved("to_excel", index=False),
        lambda: saved("to_excel", startrow=2, startcol=1, index=False),
        lambda: saved("to_excel"),
        lambda: saved("to_csv", sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-8-sig"),
        lambda: saved("to_csv", sep="\t", date_format="%m/%d/%y", encoding="utf-16", na_rep="#N/A"),
        lambda: saved("to_csv", date_format="%d-%b-%y", lineterminator="\r\n", index=False),
        lambda: saved("to_csv", date_format="%A, %B %d, %Y", index=False),
        lambda: saved("to_csv", date_format="%m/%d/%Y 12:00:00 AM", index=False),
    ],
)
@pytest.mark.parametrize("like", [False, True])
def test_however_it_was_saved_it_gives_the_same_arrays(source, like):
    clean = read(SALES, "returned")
    table = nbt.read_table(source(), "returned", like=clean if like else None)
    assert (table.columns, table.classes) == (clean.columns, clean.classes)
    assert_array_equal(table.X, clean.X, strict=True)
    assert_array_equal(table.y, clean.y, strict=True)


def test_a_dataframe_is_left_as_it_was():
    frame = typed()
    nbt.read_table(frame, "returned", scale=True)
    pd.testing.assert_frame_equal(frame, typed())


def test_a_workbooks_own_numbers_are_never_taken_for_thousands(tmp_path):
    frame = pd.DataFrame({"a": [1.234, 2, 3.125], "b": ["1,5", "2,5", "3,5"]})
    frame.to_excel(path := tmp_path / "book.xlsx", index=False)
    with pytest.raises(nbt.DataError, match=r"line 2.*one mark throughout"):
        nbt.read_table(path)
    assert_allclose(nbt.read_table(path, ignore="b").X[:, 0], frame["a"], 1e-7)


def test_a_workbook_with_several_sheets_is_asked_about(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"a": [1, 2]}).to_excel(book, sheet_name="Notes", index=False)
        pd.DataFrame({"a": [3, 4]}).to_excel(book, sheet_name="Data", index=False)
    with pytest.raises(nbt.DataError, match=r"\['Notes', 'Data'\].*sheet="):
        nbt.read_table(path)
    assert nbt.read_table(path, sheet="Data").X.tolist() == [[3], [4]]


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["1,250.50", "3"], [1250.5, 3]),
        (["$1,250", "-$3", "$-4"], [1250, -3, -4]),
        (["1.250,50 €", "3,00 €"], [1250.5, 3]),
        (["1 250,5", "1\xa0000"], [1250.5, 1000]),
        (["1'250.5", "12,34,567"], [1250.5, 1234567]),
        (["12.5 kg", "3 kg"], [12.5, 3]),
        (["'1.5'", "'2'"], [1.5, 2]),
        (["TRUE", "false"], [1, 0]),
    ],
)
def test_amounts(cells, expected):
    assert column(*cells).X[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "cells, line",
    [
        (["1", "2", "l", "1"], 4),
        (["0", "1"] * 50 + ["O"], 102),
        (["1.5", "2.5x", "3"], 3),
        (["12", "12x", "13"], 3),
        ([*map(str, range(30)), *["unknown"] * 40], 32),
        (["$5", "€5", "$6"], 3),
        (["1.5 kg", "300 g", "2 kg"], 3),
        (["5", "-", "7", "-", "-", "8"], 3),
        (["2024-01-05", "10:30", "2024-01-07"], 3),
        (["10:30", "2024-01-05", "11:00"], 3),
        (["10:30", "1O:45", "11:00", "11:15"], 3),
        (["2024-01-05", "2024-13-45", "2024-01-07"], 3),
        (["25/01/2024", "26/01/2024", "01/27/2024"], 4),
    ],
)
def test_a_typo_is_an_error_and_makes_no_categories(cells, line):
    with pytest.raises(nbt.DataError, match=rf"line {line}, column 1 \('a'\)"):
        column(*cells)


@pytest.mark.parametrize(
    "cells, categories",
    [
        (["0", "1", "3+"] * 3, ["0", "1", "3+"]),
        (["1st", "2nd", "1st"], ["1st", "2nd"]),
        (["10-19", "20-29", "10-19"], ["10-19", "20-29"]),
        (["2019-20", "2010-11", "2010-11"], ["2010-11", "2019-20"]),
        (["EU", "NA", "EU", "AS"], ["AS", "EU", "NA"]),
        (["Male", "male ", "Male", "None"], ["Male", "None"]),
        (["No", "no", "YES", "No", "Yes", "Yes"], ["No", "Yes"]),
        (["***", "****", "***"], ["***", "****"]),
        (["aa", "Aa", "AA", "Aa"], ["AA", "Aa", "aa"]),
    ],
)
def test_categories(cells, categories):
    table = column(*cells)
    assert table.columns == [f"a={category}" for category in categories]
    assert (table.X.sum(axis=1) == 1).all()


@pytest.mark.parametrize("case", [str, str.lower, str.upper, str.swapcase])
def test_the_order_of_categories_does_not_depend_on_their_case(case):
    table = column(*map(case, ["Yes", "maybe", "No", "b", "Yes"]))
    assert table.X.argmax(axis=1).tolist() == [3, 1, 2, 0, 3]


def test_options_settle_a_columns_kind():
    assert column("01", "1", "01", categories="a").columns == ["a=01", "a=1"]
    assert column("1", "-", "-999", "3", na_values=["-", -999]).X[:, 0].tolist() == [1, 2, 2, 3]
    assert column(*"vwxyz", features="a").X.tolist() == np.eye(5).tolist()
    assert column("7", "9", name="id", features="id").X.tolist() == [[7], [9]]
    assert column("7", "7", name="shop_id").X.tolist() == [[7], [7]]
    with pytest.raises(nbt.DataError, match=r"none is left.*'a': 'text'.*features="):
        column(*"vwxyz")


def test_day_and_month_are_not_guessed():
    with pytest.raises(nbt.DataError, match=r"line 3.*'01/02/2024'.*day_first=True"):
        column("01/01/2024", "01/02/2024")
    for day_first, last in [(True, "2024-02-01"), (False, "2024-01-02")]:
        table = column("01/01/2024", "01/02/2024", day_first=day_first)
        assert table.summary[0].range == f"2024-01-01 to {last}"
    both = read("from,to\n01/02/2024,13/02/2024\n02/02/2024,14/02/2024\n")
    assert both.summary[0].range == "2024-02-01 to 2024-02-02"
    train = column("01/02/2024", "13/02/2024")
    assert column("01/02/2024", like=train).X[0].tolist() == train.X[0].tolist()


def test_short_years_and_months():
    assert column("13/01/65", "31/12/49").summary[0].range == "1965-01-13 to 2049-12-31"
    assert column("1-Jan-50", "5 Sept 2060").summary[0].range == "1950-01-01 to 2060-09-05"


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"year_first": True}, "2024-01-15 to 2024-02-03"),
        ({"day_first": False}, "2024-01-15 to 2024-02-03"),
        ({"year_first": False}, "2003-02-24 to 2015-01-24"),
        ({"day_first": True}, "2003-02-24 to 2015-01-24"),
    ],
)
def test_a_short_year_is_not_guessed_to_come_last(options, expected):
    with pytest.raises(nbt.DataError, match=r"line 2.*'24-01-15'.*day_first=True or year_first="):
        column("24-01-15", "24-02-03")
    train = column("24-01-15", "24-02-03", **options)
    assert train.summary[0].range == expected
    assert column("24-02-03", like=train).X[0].tolist() == train.X[1].tolist()


def test_rows_may_settle_where_a_short_year_stands():
    assert column("99-12-31", "24-01-15").summary[0].range == "1999-12-31 to 2024-01-15"
    assert column("31-12-99", "24-01-15").summary[0].range == "1999-12-31 to 2015-01-24"
    with pytest.raises(nbt.DataError, match="day or the year"):
        column("24-01-15", like=column("2024-01-15", "2024-02-03"))
    with pytest.raises(nbt.DataError, match="day_first=False with year_first=False"):
        column("01-02-03")
    assert column("01-02-03", day_first=False, year_first=False).summary[0].low == 1041465600
    with pytest.raises(ValueError, match="year_first"):
        column("01-02-03", day_first=True, year_first=True)


def test_a_short_year_before_slashes_must_be_asked_for():
    assert column("24/01/15").summary[0].range == "2015-01-24 to 2015-01-24"
    with pytest.raises(nbt.DataError, match=r"line 3.*'99/12/31'.*year_first=True"):
        column("24/01/15", "99/12/31")
    table = column("24/01/15", "99/12/31", year_first=True)
    assert table.summary[0].range == "1999-12-31 to 2024-01-15"


def test_a_month_with_a_short_year_is_a_date():
    assert column("Dec-99", "Jan-23", "FEB-23").summary[0].range == "1999-12-01 to 2023-02-01"
    for days in (["Jan-23", "Jan-24", "Jan-25"], ["Jan-23 10:30", "Feb-24 11:00"], ["Abc-23"]):
        assert column(*days * 2).summary[0].kind == "category"


@pytest.mark.parametrize(
    "form", ["%Y-%m-%dT%H:%M:%S.%f", "%m/%d/%Y %I:%M:%S.%f %p", "%a, %d %B %Y %H:%M:%S.%f"]
)
def test_many_distinct_moments_are_read_as_pandas_wrote_them(form):
    seconds = np.random.default_rng(0).integers(-(10**10), 10**10, 3000) / 4
    table = column(*pd.to_datetime(seconds, unit="s").strftime(form), dtype="float64")
    assert_allclose(table.X[:, 0], (seconds - seconds.mean()) / seconds.std(), 0, 1e-12)


def test_many_distinct_amounts_are_read_exactly_and_one_typo_is_found():
    values = np.random.default_rng(0).integers(-(10**8), 10**8, 5000) / 100
    cells = [f"${value:,.2f}" if value > 0 else f"(${-value:,.2f})" for value in values]
    assert_array_equal(column(*cells, dtype="float64").X[:, 0], values)
    with pytest.raises(nbt.DataError, match=r"line 5002.*'\$1O' is not a number"):
        column(*cells, "$1O")


@pytest.mark.parametrize("index, name", [("day", "day"), ("order_id", "order_id"), ("day", None)])
def test_an_index_that_may_hold_data_is_listed_as_left_out(index, name):
    frame = typed().set_index(index).rename_axis(name)
    for source in (frame, io.BytesIO(frame.to_parquet())):
        last = nbt.read_table(source, -1).summary[-1]
        assert (last.name, last.kind, last.role) == (name or "index", "index", "left out")
        assert "reset_index()" in last.treatment
    assert nbt.read_table(typed()[::-1], -1).summary[-1].name == "returned"


def test_an_id_may_have_a_gap_or_come_twice():
    rows = "".join(f"{key},1.5\n" for key in [*range(100, 130), 100, ""])
    assert read("id,a\n" + rows).columns == ["a"]


def test_a_dataframe_may_hold_lists_or_have_numbers_as_names():
    assert nbt.read_table(pd.DataFrame({"a": range(5), "b": [[n] for n in range(5)]})).columns == [
        "a"
    ]
    frame = pd.DataFrame([[10, 11, 12, 13]]).drop(columns=0)
    with pytest.raises(nbt.DataError, match=r"target is 2.*position or.*name.*'2'"):
        nbt.read_table(frame, 2)
    assert [nbt.read_table(frame, target).y[0] for target in ("2", -1)] == [12, 13]


def test_times_of_day():
    table = column("6:00 AM", "12:00", "6:00 pm", "00:00:00")
    assert_allclose(table.X[:, 1:], [[1, 0], [0, -1], [-1, 0], [0, 1]], atol=1e-6)
    zones = column("2024-01-05T12:00:00Z", "5 Jan 2024 17:30+05:30", "2024-01-06 00:00")
    assert zones.X[0].tolist() == zones.X[1].tolist() != zones.X[2].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ("1700000001", "1700000060"),
        ("1e-50", "0.5"),
        ("1000000.01", "1000000.02"),
        ("16777217", "0"),
    ],
)
def test_no_number_is_changed_by_float32(cells):
    table = column(*cells)
    assert table.X[:, 0].tolist() == [*map(float, cells)]
    assert "float64" in table.summary[0].treatment
    assert_allclose(np.abs(column(*cells, scale=True).X), np.ones((2, 1), np.float32), strict=True)


def test_labels_that_are_written_as_names_stay_apart():
    table = read("a,y\n1,01\n2,1\n3,001\n", "y")
    assert (table.y.tolist(), table.classes) == ([1, 2, 0], ["001", "01", "1"])
    table = read("0.5,'-1'\n1.5,'1'\n", -1)
    assert (table.y.tolist(), table.classes) == ([0, 1], ["-1", "1"])
    assert read("a,y\n1,01\n2,02\n", "y").y.tolist() == [1, 2]


def test_rows_without_a_target_are_dropped_only_if_asked():
    text = "a,b,y\n1,u,cat\n2,w,\n3,v,dog\n"
    with pytest.raises(nbt.DataError, match=r"line 3.*1 of 3 rows.*drop_unlabelled=True"):
        read(text, "y")
    table = read(text, "y", drop_unlabelled=True)
    assert named(table) == {"a": [1, 3], "b=u": [1, 0], "b=v": [0, 1]}
    assert "1 of 3 rows" in table.summary[-1].treatment


def test_missing_fills_a_target_only_if_its_row_is_not_to_be_dropped():
    text = "a,y\n1,\n,2.5\n"
    assert read(text, "y", missing=0).summary[1].treatment == "target; gaps filled with 0"
    X, y = read(text, "y", missing=0, drop_unlabelled=True)
    assert (X.tolist(), y.tolist()) == ([[0]], [2.5])


CODES = """\
saved,deck,name,age,ticket,fare,berth
0,3,"Ash, A",30,B/7 1001,8.5,
1,1,"Birch, B",41,QD 2002,60.25,D12
1,3,"Cedar, C",19,XY/3. 3003,9.75,
1,1,"Dogwood, D",33,4004,48.5,D40
0,3,"Elm, E",52,5005,7.5,
0,3,"Fir, F",27,6006,8.25,
"""


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize("target", [0, "saved"])
def test_codes_and_gaps_do_not_move_the_header(target, header):
    assert named(read(CODES, target, header=header))["age"] == [30, 41, 19, 33, 52, 27]


@pytest.mark.parametrize("head", ["", "size,colour,fit\n", "Shirts\n\nsize,colour,fit\n"])
def test_a_table_of_words_alone(head):
    table = read(head + "small,red,no\nlarge,blue,yes\nsmall,blue,yes\n" * 3, -1)
    assert table.X.shape == (9, 4) and table.y.tolist() == [0, 1, 1] * 3


def test_a_word_and_years_are_a_header():
    table = read("land,2019,2020,2021\nA,1,2,3\nA,5,4,6\n", -1)
    assert (table.columns, table.y.tolist()) == (["land=A", "2019", "2020"], [3, 6])


def test_an_encoding_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(encoding, "MOST_ADDED", 19)
    with pytest.raises(nbt.DataError, match=r"20 values.*limit of 19.*'shop': 3.*ignore="):
        read(SALES, "returned")


# Reading one table like another


def test_like_takes_the_columns_by_name_with_the_first_tables_figures():
    train = read(SALES, "returned", scale=True)
    assert_allclose(train.X[:, train.columns.index("price")].std(), 1, 1e-6)
    frame = pd.read_csv(io.StringIO(SALES)).iloc[[4, 1], ::-1].rename(columns=str.upper)
    test = read(frame.assign(extra=1).to_csv(index=False), like=train)
    assert_array_equal(test.X, train.X[[4, 1]], strict=True)
    assert (test.y.tolist(), test.classes, test.columns) == ([1, 1], train.classes, train.columns)
    for without in (frame.drop(columns=["RETURNED", "CUSTOMER"]), frame.assign(RETURNED=None)):
        X, y = nbt.read_table(without, like=train)
        assert y is None and (X == test.X).all()


def test_like_without_a_header_goes_by_position():
    train = read("a,1,u\nb,2,v\na,3,u\n", 1)
    assert read("b,7,u\n", like=train).y.tolist() == [7]
    assert read("b,u\n", like=train).X.tolist() == [[0, 1, 1, 0]]
    with pytest.raises(nbt.DataError, match="4 columns, but the first table had 3"):
        read("b,7,u,9\n", like=train)


def test_like_counts_unseen_categories_and_fills_new_gaps():
    train = read("a,b,y\nnorth,1,0\nsouth,3,1\n", "y")
    test = read("a,b\nnorht,\nSOUTH,5\nnorht,1\n", like=train)
    assert test.X.tolist() == [[0, 0, 2], [0, 1, 5], [0, 0, 1]]
    assert test.unseen == {"a": {"norht": 2}}
    assert "2 of 3 rows: 'norht' (nearly 'north')" in str(test)


@pytest.mark.parametrize(
    "text, message",
    [
        ("a,b,y\n5%,u,Cat\n", "line 2, column 3 .*'Cat'.*nearly 'cat'"),
        ("a,b,y\n5%,u,fish\n", r"'fish' is not among the classes \['cat', 'dog'\]"),
        ("a,y\n5%,cat\n", "first table is 'b', but no column has that name"),
        ("a,b\nu,u\n", "line 2, column 1 .*not a number"),
        ("a,b\n12,u\n", "unit is '', but in the first table it was '%'"),
    ],
)
def test_what_is_not_like_the_first_table_is_named(text, message):
    with pytest.raises(nbt.DataError, match=message):
        read(text, like=read("a,b,y\n5%,u,cat\n9%,v,dog\n", "y"))


def test_like_takes_one_row_of_a_column_of_percentages():
    train = column("50%", "90%")
    for cell, value in [("", 0.7), ("0", 0), ("0.01", 0.01), ("1", 1), ("2%", 0.02)]:
        assert column(cell, like=train).X[0, 0] == pytest.approx(value)
    with pytest.raises(nbt.DataError, match="unit is ''"):
        column("2", like=train)


def test_like_checks_the_unit_of_the_target():
    train = read("a,y\n1,5%\n2,9%\n", "y")
    for first in (train, encoding.Encoding.from_json(train.encoding.to_json())):
        with pytest.raises(nbt.DataError, match=r"line 2, column 2 .*unit is ''.*was '%'"):
            read("a,y\n1,7\n", like=first)
    for cell in ("7%", "0.07"):
        assert read(f"a,y\n1,{cell}\n", like=train).y == pytest.approx([0.07])
    with pytest.raises(nbt.DataError, match="unit is '%', but in the first table it was ''"):
        read("a,y\n1,7%\n", like=read("a,y\n1,5\n2,9\n", "y"))


def test_like_knows_a_category_however_few_rows_show_it():
    assert column("2.0", like=column("1", "2", categories="a")).X.tolist() == [[0, 1]]
    test = column("NA", like=column("EU", "NA"))
    assert test.X.tolist() == [[0, 1]] and test.summary[0].missing == 0
    assert "'m' (nearly 'M')" in str(column("m", like=column("M", "F")))


def test_like_leaves_no_choice_to_make():
    train = column("1", "2")
    with pytest.raises(ValueError, match="like= settles scale"):
        column("1", "2", like=train, scale=True)
    assert encoding.Encoding.from_json(train.encoding.to_json()) == train.encoding
