"""Files as people save them give the clean file's rows, or a message that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_neufair.tabular import splitting
from lightning_neufair.tabular.config import DatasetConfig, FileFormat
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.features.numbers import NumberReader, read_number
from lightning_neufair.tabular.io.reading import read_table

from support import loans

TABLE = loans(400)


def build(table=TABLE, path="loans.csv", **options):
    if table is not None:
        table.to_csv(path, index=False)
    return Dataset.build(
        DatasetConfig(**{"path": path, "target": "approved", "positive": "yes", "protected": "sex"} | options), 0
    )


def contents(dataset):
    return (*dataset.rows[torch.arange(len(dataset.splits))], torch.tensor(dataset.splits))


def as_text(change, encoding="utf-8", **options):
    def save(path):
        Path(path).write_bytes(change(TABLE.to_csv(index=False, **options)).encode(encoding))

    return save


def with_column(name, change):
    return lambda path: TABLE.assign(**{name: change(TABLE[name])}).to_csv(path, index=False)


def dated(spelling):
    return with_column("applied", lambda column: pd.to_datetime(column).dt.strftime(spelling))


def workbook(path):
    with pd.ExcelWriter(path, engine="xlsxwriter") as writer:
        pd.DataFrame({"Notes": ["Exported on Monday"]}).to_excel(writer, sheet_name="About", index=False)
        TABLE.assign(applied=pd.to_datetime(TABLE["applied"])).to_excel(writer, index=False, startrow=2, startcol=1)


def parquet_parts(path):
    Path(path).mkdir()
    Path(path, "_SUCCESS").touch()
    for part in range(2):
        TABLE[200 * part : 200 * (part + 1)].to_parquet(Path(path, f"part-{part}.parquet"), index=False)


VARIANTS = {
    "european.csv": as_text(
        lambda text: "\ufeffLoans, 2024\r\n\r\n" + text.replace("\n", "\r\n"), sep=";", decimal=","
    ),
    "padded_title.csv": as_text(lambda text: f"Loans,,,,,,,,\n,,,,,,,,\n{text},,,,,,,,\n\n"),
    "blank_rows.csv": as_text(lambda text: text.replace("\n", "\n\n  \n", 5)),
    "windows.csv": as_text(str, "cp1252"),
    "unicode.TSV": as_text(str, "utf-16", sep="\t"),
    "shouting[1].csv": as_text(lambda text: text.upper().replace("ANNUAL_INCOME", "Annual Income ")),
    "reversed.csv": lambda path: TABLE.iloc[:, ::-1].to_csv(path, index=False),
    "spellings.csv": with_column(
        "sex", lambda column: column.where(column.index % 3 > 0, " " + column.str.lower() + " ")
    ),
    "currency.csv": with_column("annual_income", lambda column: column.map("${:,.2f}".format)),
    "brackets.csv": with_column("balance", lambda column: column.map(lambda each: f"({-each})" if each < 0 else each)),
    "units.csv": with_column("hours", lambda column: column.astype(str) + " h"),
    "day_first.csv": dated("%d/%m/%Y"),
    "month_first.csv": dated("%m/%d/%y"),
    "month_names.csv": dated("%b %d, %Y"),
    "typed.parquet": lambda path: (
        TABLE.assign(applied=pd.to_datetime(TABLE["applied"])).astype({"region": "category"}).to_parquet(path)
    ),
    "offset.xlsx": workbook,
    "euro.csv": with_column("annual_income", lambda column: column.map("€{:,.2f}".format)),
    "commas_in_text.tsv": lambda path: TABLE.assign(note="a, b, c, d, e, f, g, h, i, j, k, l").to_csv(
        path, sep="\t", index=False
    ),
    "dashes.csv": as_text(lambda text: text.replace("\n", "\n,,-,-,-,-,,,\n", 1)),
    "old_mac.csv": as_text(lambda text: text.replace("\n", "\r")),
    "trailing_separators.csv": as_text(lambda text: text.replace("yes\n", "yes,\n")),
    "line_breaks.csv": lambda path: TABLE.assign(note="one\ntwo, three").to_csv(path, index=False),
    "with_extras.csv": as_text(
        lambda text: f"{text}{text.partition(chr(10))[0]}\nTotal,,,1,2,3,,,\nExported on Monday\n"
    ),
    "packed.csv.gz": lambda path: TABLE.to_csv(path, index=False),
    "packed.zip": lambda path: TABLE.to_csv(path, index=False),
    "parts": parquet_parts,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_rows_in_training_and_in_scoring(name):
    clean = build()
    VARIANTS[name](name)
    torch.testing.assert_close(contents(build(None, name)), contents(clean))
    encoding = clean.schema.encoding
    inputs, notes = encoding.encode(read_table(Path(name), FileFormat(), encoding.names).records, FileFormat())
    torch.testing.assert_close(inputs[:], contents(clean)[0])
    assert len(notes) == (name == "units.csv")


@pytest.mark.parametrize(
    ("text", "mark", "expected"),
    [
        ("1,234.5", ".", 1234.5),
        ("1.234,5", ",", 1234.5),
        ("1 234,5 €", ",", 1234.5),
        ("12,34,567", ".", 1234567),
        ("-$5", ".", -5),
        ("5-", ".", -5),
        ("1.5e-3", ".", 0.0015),
        ("0,123", ".", np.nan),
        ("1,5", ".", np.nan),
        ("A11", ".", np.nan),
        ("01.02.2024", ",", np.nan),
    ],
)
def test_numbers(text, mark, expected):
    assert read_number(text, mark) == pytest.approx(expected, nan_ok=True)


def test_an_ambiguous_number_or_date_is_not_guessed():
    days = pd.Series([f"{1 + row % 12:02}/{1 + row % 7:02}/2024" for row in range(400)])
    table = TABLE[["sex", "approved"]].assign(amount=[f"{1 + row % 9},{row:03}" for row in range(400)], day=days)
    with pytest.raises(ValueError, match="'amount'.*decimal option"):
        build(table)
    with pytest.raises(ValueError, match="'day'.*day_first"):
        build(table, decimal="comma")
    for decimal, day_first, amount, last_month in [("comma", True, 10, 7), ("point", False, 10_000, 12)]:
        amounts, dates = build(table, decimal=decimal, day_first=day_first).schema.encoding.numeric_columns
        assert amount / 2 < amounts.high <= amount
        assert pd.Timestamp(dates.high - 5, unit="D").month == last_month


def test_columns_are_read_by_their_kind():
    rng = np.random.default_rng(0)
    table = TABLE.assign(
        name=[f"Customer {row}" for row in range(400)],
        comment=[f"note {row} about the call" if row % 2 else None for row in range(400)],
        serial=rng.permutation(400),
        branch="HQ",
        balance=TABLE["balance"].astype(object).where(TABLE.index % 50 > 0, "n/a").where(TABLE.index != 7, "see file"),
        paid_out=np.where(TABLE["approved"] == "yes", rng.random(400).round(4), np.nan),
    )
    dataset = build(table)
    encoding = dataset.schema.encoding
    assert [column.name for column in encoding.numeric_columns] == [
        "age",
        "annual_income",
        "applied",
        "balance",
        "hours",
        "paid_out",
    ]
    assert [column.name for column in encoding.categories] == ["region"]
    assert "'see file'" in dataset.notes[0]
    assert ["'paid_out'" in warning for warning in dataset.schema.warnings] == [True]
    assert contents(dataset)[0].isfinite().all()
    assert not dataset.schema.sees_protected
    assert build(use_protected=True).schema.sees_protected


def test_the_encoding_is_fitted_on_the_training_rows_alone():
    clean = build()
    unseen = clean.splits != splitting.TRAIN
    changed = build(TABLE.assign(age=TABLE["age"].mask(unseen, 999), region=TABLE["region"].mask(unseen, "Mars")))
    assert changed.schema.encoding == clean.schema.encoding


def test_rows_without_a_target_or_a_group_are_counted_and_form_no_group():
    table = TABLE.assign(
        approved=TABLE["approved"].mask(TABLE.index < 7), sex=TABLE["sex"].mask(TABLE.index >= 390, "N/A")
    )
    dataset = build(table)
    assert dataset.groups.names[0] == ["Female", "Male"]
    assert [note.partition(": ")[2].split()[0] for note in dataset.notes] == ["7", "10"]
    assert (dataset.splits[:7] == splitting.UNUSED).all()


def test_bands_intersections_and_chosen_groups():
    dataset = build(
        protected=["sex", "age"], cuts=[30, 60], groups=["male & under 30", ["Female", "60 and over"]], favorable="no"
    )
    assert dataset.groups.names[0] == ["Male & under 30", "Female & 60 and over"]
    expected = np.select(
        [(TABLE["sex"] == "Male") & (TABLE["age"] < 30), (TABLE["sex"] == "Female") & (TABLE["age"] >= 60)], [0, 1], -1
    )
    assert (dataset.groups.codes == expected).all()
    assert dataset.schema.classes.favorable == 0


def test_splits_are_seeded_and_keep_a_small_group_in_each_part():
    labels, groups = np.arange(1000) % 2, (np.arange(1000) < 10).astype(int)
    splits = splitting.random_splits(labels, groups, 0)
    assert np.bincount(splits).tolist() == [600, 200, 200]
    assert np.bincount(splits[:10]).tolist() == [6, 2, 2]
    assert (splits == splitting.random_splits(labels, groups, 0)).all()
    assert (splits != splitting.random_splits(labels, groups, 1)).any()


def test_a_column_can_give_the_split():
    dataset = build(TABLE.assign(part=np.repeat(["Train", "train", "val", "TEST"], 100)), split="part")
    assert dataset.splits.tolist() == [0] * 200 + [1] * 100 + [2] * 100
    assert "part" not in dataset.schema.encoding.names


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"target": "aproved"}, "Did you mean 'approved'"),
        (TABLE, {"positive": "yess"}, "Did you mean 'yes'"),
        (TABLE, {"positive": None}, "dataset.positive=: 'no', 'yes'"),
        (TABLE, {"groups": ["Male", "Femal"]}, "Did you mean 'Female'"),
        (TABLE, {"exclude": ["regoin"]}, "Did you mean 'region'"),
        (TABLE, {"merge": {"sex": {"men": ["Mael"]}}}, "Did you mean 'Male'"),
        (TABLE, {"target": "region"}, "two values, and has 3"),
        (TABLE, {"protected": "age"}, "dataset.cuts"),
        (TABLE, {"protected": "age", "cuts": [60, 30]}, "rising"),
        (TABLE, {"cuts": [30]}, "dataset.cuts"),
        (TABLE, {"protected": "approved"}, "both the target and protected"),
        (TABLE, {"protected": "applied"}, "limit is 100"),
        (TABLE, {"split": "region"}, "train, validation or test"),
        (TABLE.assign(sex="Male"), {}, "only one group"),
        (TABLE[:40], {}, "at least 100"),
        (TABLE[:0], {}, "no rows"),
        (TABLE[["customer_id", "sex", "approved"]], {}, "No column is left"),
        (None, {"path": "lones.csv"}, "no file lones.csv"),
    ],
)
def test_a_mistake_names_its_cause(table, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        build(table, **options)


def test_a_row_with_an_unquoted_separator_is_refused():
    as_text(lambda text: text.replace("São Paulo", "São Paulo, SP", 1))("loans.csv")
    with pytest.raises(ValueError, match="more fields than the header"):
        build(None)


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 300), ("MAX_COLUMNS", 5), ("MAX_BYTES", 1000)])
def test_a_table_past_a_limit_is_refused(limit, value, monkeypatch):
    monkeypatch.setattr(f"lightning_neufair.tabular.io.table.{limit}", value)
    with pytest.raises(ValueError, match="limit"):
        build()


def test_thousands_points_are_settled_by_another_column_or_refused():
    incomes = np.arange(400) * 20 + 500
    table = TABLE[["hours", "approved"]].assign(
        income=[f"{each:,}".replace(",", ".") for each in incomes], hours="12,00"
    )
    options = {"protected": "income", "cuts": [3000], "use_protected": True}
    dataset = build(table, **options)
    assert (dataset.groups.codes == (incomes >= 3000)).all()
    assert dataset.schema.encoding.numeric_columns[0].high > 8000
    with pytest.raises(ValueError, match="decimal option"):
        build(table.drop(columns="hours"), **options)


def test_short_years_and_top_coded_ages():
    born = [f"{13 + row % 15}/03/{45 + row % 50}" for row in range(400)]
    table = TABLE.assign(applied=born, age=TABLE["age"].astype(str).mask(TABLE["age"] >= 65, "65+"))
    dataset = build(table, protected="age", cuts=[60])
    assert (dataset.groups.codes == (TABLE["age"] >= 60)).all()
    dates = next(each for each in dataset.schema.encoding.numeric_columns if each.is_date)
    assert pd.Timestamp(dates.high, unit="D").year < 2000


def test_stray_quotes_and_rival_sheets_are_refused():
    lines = TABLE.to_csv(index=False).splitlines()
    lines[10], lines[300] = (
        lines[10].replace(",", ',"', 1),
        lines[300].replace(",", ",x", 1).replace(",", '",', 2).replace('"', "", 1),
    )
    Path("loans.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match="stray quote in line 11"):
        build(None)
    with pd.ExcelWriter("loans.xlsx", engine="xlsxwriter") as writer:
        TABLE[:200].to_excel(writer, sheet_name="Old")
        TABLE.to_excel(writer, sheet_name="Current")
    with pytest.raises(ValueError, match="sheet option"):
        build(None, "loans.xlsx")
    assert len(build(None, "loans.xlsx", sheet="current").splits) == 400


@pytest.mark.parametrize("rows", [20, 400])
def test_one_mistyped_cell_does_not_change_a_columns_decimal_mark(rows):
    amounts = np.arange(rows) * 1001 + 20_000
    grouped = pd.Series([f"{amount:,}" for amount in amounts])
    table = pd.DataFrame({"income": grouped.mask(grouped.index == 3, "52,00"), "rate": "0.5"})
    np.testing.assert_array_equal(
        NumberReader(table, None).read("income", ""), np.where(table.index == 3, np.nan, amounts)
    )
    with pytest.raises(ValueError, match="decimal option"):
        NumberReader(table[["income"]], None).read("income", "")
    with_a_million = pd.DataFrame({"income": grouped.mask(grouped.index == 3, "1,200,000")})
    assert NumberReader(with_a_million, None).read("income", "")[2:4].tolist() == [22_002, 1_200_000]


@pytest.mark.parametrize("copied", [TABLE, TABLE[TABLE["approved"] == "yes"].head(30)], ids=["all", "oversampled"])
def test_copied_rows_stay_in_one_part_of_the_split(copied):
    table = pd.concat([TABLE, copied.assign(customer_id=copied["customer_id"] + 400)], ignore_index=True)
    dataset = build(table)
    assert pd.Series(dataset.splits).groupby(table["annual_income"]).nunique().max() == 1
    assert np.bincount(dataset.splits) / len(table) == pytest.approx([0.6, 0.2, 0.2], abs=0.03)
    assert dataset.schema.warnings[-1].startswith(f"{len(copied)} rows are copies")


def test_a_common_case_is_shared_out_among_the_parts():
    dataset = build(pd.concat([TABLE, TABLE, *[TABLE.head(1)] * 300]))
    assert np.bincount(dataset.splits[800:]) / 300 == pytest.approx([0.6, 0.2, 0.2], abs=0.06)


def test_a_given_split_that_separates_copies_is_obeyed_with_a_warning():
    splits = np.repeat(["train", "validation", "test"], [300, 100, 100])
    dataset = build(pd.concat([TABLE, TABLE.head(100)]).assign(part=splits), split="part")
    assert np.bincount(dataset.splits).tolist() == [300, 100, 100]
    assert dataset.schema.warnings[0].startswith("100 of the 100 test rows are copies")
    assert "100 test rows of people seen in training" in dataset.schema.warnings[1]


@pytest.mark.parametrize("positives", [0.5, 0.02])
@pytest.mark.parametrize("values", [3, 20, 150])
def test_rows_that_are_alike_by_chance_are_not_copies(values, positives):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(values, size=(5000, 2)), columns=["visits", "debts"])
    chances = 2 * positives * table["visits"] / values
    table = table.assign(sex=rng.choice(["f", "m"], 5000), approved=np.where(rng.random(5000) < chances, "yes", "no"))
    assert not build(table).schema.warnings


def test_a_group_whose_code_reads_as_missing_is_pointed_out_and_can_be_named():
    table = TABLE.assign(race=np.resize(["W", "B", "NA", "W", ""], 400))
    assert "'dataset.merge={race:{its_name:[NA]}}'" in build(table, protected="race").notes[1]
    dataset = build(table, protected="race", merge={"race": {"native": ["NA"]}})
    assert dataset.groups.names[0] == ["B", "native", "W"]
    assert np.bincount(dataset.groups.codes + 1).tolist() == [80, 80, 80, 160]
    assert len(dataset.notes) == 1
    with pytest.raises(ValueError, match="reads as a missing value"):
        build(table, protected="race", merge={"race": {"NA": ["NA"]}})


@pytest.mark.parametrize(("thousands", "mark"), [",.", ".,"])
def test_one_row_is_read_as_training_read_its_spelling(thousands, mark):
    income = [f"${20_000 + 97 * row:,}".replace(",", thousands) for row in range(400)]
    table = TABLE[["sex", "approved"]].assign(income=income, rate=[f"{row % 9}{mark}5" for row in range(400)])
    encoding = build(table).schema.encoding
    plain = pd.DataFrame({"income": [36_928], "rate": [4]})

    def encoded(income):
        return encoding.encode(plain.assign(income=income), FileFormat())[0].dense

    assert torch.equal(encoded(f"$36{thousands}928"), encoded(36_928))
    with pytest.raises(ValueError, match="decimal option"):
        encoded(f"$36{mark}928")
    with pytest.raises(ValueError, match="decimal option"):
        encoding.encode(plain.assign(income=f"$36{mark}928", rate=f"4{mark}5"), FileFormat())
    in_another_locale = plain.assign(income=f"$36{mark}928", rate=f"4{thousands}0")
    assert torch.equal(encoding.encode(in_another_locale, FileFormat())[0].dense, encoded(36_928))
    with pytest.raises(ValueError, match="'rate' is not a column of the table. Add it"):
        encoding.encode(plain.drop(columns="rate"), FileFormat())


def test_scoring_notes_blanks_and_outliers_even_of_a_kind_that_training_had():
    some = TABLE.index % 10 == 0
    table = TABLE[["sex", "approved", "age", "region"]].mask(np.outer(some, [False, False, True, True]))
    dataset = build(table)

    def noted(rows):
        return [note.partition(",")[0] for note in dataset.schema.encoding.encode(rows, FileFormat())[1]]

    usual = table[~some].assign(age=40)
    assert dataset.notes == [] and noted(usual) == []
    assert noted(usual.assign(age=None, region=None)) == [
        "age: 360 missing values of 360",
        "region: 360 missing values of 360.",
    ]
    for rows in (usual[:1].assign(age=4), usual.assign(age=[400] + [40] * 359)):
        assert noted(rows)[0] == "age: 1 value outside the training rows' range"


@pytest.mark.parametrize("row", [3, 40_000, 59_999])
@pytest.mark.parametrize("field", [0, 2])
def test_a_quote_that_is_never_closed_is_refused_with_its_line(row, field):
    lines = [f"{number},{number % 7},north" for number in range(60_000)]
    lines[row] = ",".join('"' * (place == field) + cell for place, cell in enumerate(lines[row].split(",")))
    Path("open.csv").write_text("\n".join(["a,b,c", *lines, ""]))
    with pytest.raises(ValueError, match=f"stray quote in line {row + 2} "):
        read_table(Path("open.csv"), FileFormat(), ["a"])


def test_rows_that_are_not_records_are_found_by_line():
    rows = ["id,income,hours,region", "-,EUR,a week,", *(f'L{row},{100 + row},{row % 5},"a\nb"' for row in range(6))]
    rows += ["L6,3,east", "", "ID,Income,Hours,Region", "Subtotal,1,2,", "L7,5,1,west", "Exported today"]
    Path("rows.csv").write_text("Loans\n" + "\n".join(rows))
    table = read_table(Path("rows.csv"), FileFormat(), ["income"])
    expected = {3: "units", 16: "3 of 4 fields", 18: "the header again", 19: "a total", 21: "a note"}
    assert (table.non_records, len(table.records)) == (expected, 7)
    Path("sums.csv").write_text(
        "id,income,region\n" + "".join(f"L{row},{row}0,a\n" for row in range(9)) + "alle,360,\n"
    )
    assert read_table(Path("sums.csv"), FileFormat(), ["income"]).non_records == {11: "a total"}


def test_a_workbooks_percent_cells_are_read_as_shown_and_another_scale_is_refused():
    shares = np.arange(400) % 97
    encoding = build(TABLE.assign(used=[f"{each}%" for each in shares])).schema.encoding
    fractions = TABLE.assign(used=shares / 100)
    with pd.ExcelWriter("new.xlsx", engine="xlsxwriter") as writer:
        fractions.to_excel(writer, index=False)
        writer.sheets["Sheet1"].set_column(9, 9, None, writer.book.add_format({"num_format": "0%"}))
    table = read_table(Path("new.xlsx"), FileFormat(), encoding.names).records
    assert torch.equal(encoding.encode(table, FileFormat())[0].dense, build(None).rows.inputs.dense)
    for rows in (fractions, table.assign(annual_income=table["annual_income"] / 1000)):
        with pytest.raises(ValueError, match="another scale"):
            encoding.encode(rows, FileFormat())
    for rows in (fractions[50:51], table.assign(annual_income=table["annual_income"] / 12)):
        assert "Check that the unit" in " ".join(encoding.encode(rows, FileFormat())[1])
    of_fractions = build(fractions)
    torch.testing.assert_close(
        of_fractions.schema.encoding.encode(table, FileFormat())[0].dense, of_fractions.rows.inputs.dense
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("email", "a{}@example.invalid"), ("who", "K{:05}"), ("client", "{}"), ("contact", "447700900{:03}"), ("x", None)],
)
def test_repeat_customers_stay_in_one_split_and_are_no_input(name, value):
    table = pd.concat([TABLE] * 5, ignore_index=True).drop(columns="customer_id").assign(balance=np.arange(2000) * 1.5)
    people = np.tile(np.arange(400), 5)
    column = list(map(value.format, people)) if value else people * 0.25
    dataset = build(table.assign(**{name: column}), person=None if value else name)
    assert name not in dataset.schema.encoding.names
    assert "annual_income" in dataset.schema.encoding.names
    assert pd.Series(dataset.splits).groupby(people).nunique().max() == 1
    assert "2,000 rows are from 400 people" in dataset.schema.warnings[-1]


def test_a_branch_or_a_first_name_is_not_taken_for_a_person():
    first = TABLE["sex"] + [chr(97 + row % 26) + chr(97 + row % 5) for row in range(400)]
    assert not build(TABLE.assign(branch_id=np.arange(400) % 30, first_key=first)).schema.warnings


def test_copies_of_the_protected_column_are_left_out_and_proxies_are_measured():
    male = TABLE["sex"] == "Male"
    title = np.where(male, "Mr", np.where(TABLE["age"] > 40, "Mrs", "Ms"))
    copies = {"sex.1": TABLE["sex"], "code": 1 + male, "female": np.where(male, "", "x")}
    dataset = build(TABLE.assign(**copies, title=np.where(TABLE.index < 10, "Dr", title)))
    assert dataset.schema.encoding.names == build().schema.encoding.names
    assert dataset.group_accuracy > 0.95  # `hours` stands in for it.
    assert build(exclude="hours").group_accuracy < 0.7
    by_age = build(TABLE.assign(born=2024 - TABLE["age"]), protected="age", cuts=[40])
    assert "born" not in by_age.schema.encoding.names


@pytest.mark.parametrize(
    "text",
    [
        "rating,age,debt\n" + "Good,30,1\nAverage,40,\nAverage,41,2\nPoor,50,\n" * 30,
        "rating,age,debt\nGood,30,1\nAverage,40,2\nPoor,50,3\n",
        "rating,age,debt\nAverage,40,\n",
        "name,age,debt\n" + "Lee,30,1\n" * 9 + "Sum,31,2\nKnee total,4,5\n" + "Lee,30,1\n" * 9,
        "age,kids,debt\n30,0,1\n31,1,1\n32,1,1\n33,2,1\n34,0,1\n35,4,\n",
        "region,age,debt\nnorth,unknown,unknown\n" + "south,30,1\n" * 9,
        'age,a,b,c,d,note\n1,2,3,4,5,"Called.\nHas car, house, boat, dog, cat, and a job"\n',
    ],
)
def test_ordinary_rows_are_records(text):
    Path("rows.csv").write_text(text)
    table = read_table(Path("rows.csv"), FileFormat(), ["age"])
    assert (table.non_records, len(table.records)) == ({}, len(pd.read_csv("rows.csv")))


def test_amounts_are_not_taken_for_identifiers_or_percentages():
    rng = np.random.default_rng(0)
    table = TABLE.assign(
        price=rng.integers(1_200_000, 9_000_000, 400), mobile=rng.integers(300, size=400), rank=range(400)
    )
    assert {"price", "mobile"} < set(build(table).schema.encoding.names)
    assert build(table, features=["rank", "age"]).schema.encoding.names == ["age", "rank"]
    with pd.ExcelWriter("rate.xlsx", engine="xlsxwriter") as writer:
        TABLE[:20].to_excel(writer, index=False)
        writer.sheets["Sheet1"].write(22, 2, 0.43, writer.book.add_format({"num_format": "0%"}))
    assert read_table(Path("rate.xlsx"), FileFormat(), ["age"]).records["age"].tolist() == TABLE["age"][:20].tolist()
