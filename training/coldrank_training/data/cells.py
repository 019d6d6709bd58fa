"""SQL that takes a file's way of writing values out of them, so that the encoder sees what a client would send."""

import re
from dataclasses import dataclass

from coldrank.features.values import CLICK, NO_CLICK, NO_VALUE
from coldrank.spec import Column
from coldrank_training.data.sheet import Sheet, fits, literal

INTEGER_TYPES = ("BOOLEAN", "TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER")
FLOAT_TYPES = ("FLOAT", "DOUBLE")
_NO_NUMBER = "(?i)" + "|".join(map(re.escape, NO_VALUE))
_INTEGER = r"0|-?[1-9]\d{0,17}"
_GROUPING = " '\u00a0\u202f"


def _number(mark: str) -> str:
    """A pattern for numbers with this decimal mark, their thousands grouped or not."""
    groups = _GROUPING + ("," if mark == "." else ".")
    plain = rf"(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?"
    return rf"[+-]?({plain}|[1-9]\d{{0,2}}([{groups}]\d{{3}})+([{mark}]\d*)?)"


def _present(sheet: Sheet, name: str) -> str:
    """The column's text, null where it says that there is no number."""
    text = sheet.text(name)
    return f"CASE WHEN NOT {fits(text, _NO_NUMBER)} THEN {text} END"


@dataclass(frozen=True)
class Digits:
    """How many of a column's distinct values can be read as numbers, and in which way."""

    values: int
    integers: int  # in their shortest spelling
    by_point: int
    by_comma: int
    marked: int  # with a point or a comma

    @classmethod
    def of(cls, sheet: Sheet, name: str) -> "Digits":
        tests = [fits("v", pattern) for pattern in (_INTEGER, _number("."), _number(","), ".*[.,].*")]
        counts = (f"count(*) FILTER ({test})" for test in tests)
        return cls(*sheet.survey(name, f"count(*) FILTER (NOT {fits('v', _NO_NUMBER)})", *counts))

    @property
    def numbers(self) -> int:
        return max(self.by_point, self.by_comma)


def _decimal_mark(sheet: Sheet, name: str, digits: Digits) -> str:
    if digits.by_point != digits.by_comma:
        return "." if digits.by_point > digits.by_comma else ","
    if sheet.csv.decimal:
        return sheet.csv.decimal
    doubtful = "[.,]" if sheet.delimiter == ";" else ","
    sheet.refuse(
        name,
        fits(sheet.text(name), rf"[+-]?[1-9]\d{{0,2}}{doubtful}\d{{3}}"),
        "may be a decimal or a number in the thousands. Set data.csv.decimal to '.' or ','",
    )
    return "."


def _with_point(sheet: Sheet, name: str, digits: Digits) -> str:
    """The column's text, with each number ungrouped and its decimal mark a point."""
    text = _present(sheet, name)
    mark = _decimal_mark(sheet, name, digits)
    bare = f"translate({text}, {literal(mark + ('.' if mark == ',' else ',') + _GROUPING)}, '.')"
    return f"CASE WHEN {fits(text, _number(mark))} THEN {bare} ELSE {text} END"


def number(sheet: Sheet, name: str) -> str:
    """A DOUBLE where every value is a number; else text, for the encoder to take or refuse."""
    if sheet.type_of(name) in INTEGER_TYPES + FLOAT_TYPES:
        return f"{sheet.value(name)}::DOUBLE"
    digits = Digits.of(sheet, name)
    if digits.integers == digits.values:
        return f"try_cast({sheet.text(name)} AS DOUBLE)"
    text = _with_point(sheet, name, digits)
    return f"({text})::DOUBLE" if digits.numbers == digits.values else text


def category(sheet: Sheet, name: str) -> str:
    kind = sheet.type_of(name)
    if kind in INTEGER_TYPES:
        return f"{sheet.value(name)}::BIGINT"
    if kind in FLOAT_TYPES:
        return f"{sheet.value(name)}{'::VARCHAR' if kind == 'FLOAT' else ''}::DOUBLE"
    digits = Digits.of(sheet, name)
    if not digits.values or digits.numbers < digits.values:
        return sheet.text(name)
    if digits.integers == digits.values:
        return f"try_cast({sheet.text(name)} AS BIGINT)"
    if sheet.delimiter and digits.marked and _commas_are_marks(sheet, name, digits):
        return _with_point(sheet, name, digits)
    return _present(sheet, name)


def _commas_are_marks(sheet: Sheet, name: str, digits: Digits) -> bool:
    """Whether a category's `7,0` or `1,234` is a number written by a spreadsheet, rather than a name like `39,68`."""
    if sheet.delimiter == ";" or sheet.csv.decimal == "," or digits.by_point == digits.values:
        return True
    return sheet.every_value(name, "[^,]*(,00?)?")


def identifier(sheet: Sheet, name: str) -> str:
    if sheet.type_of(name) == "VARCHAR":
        rounded = fits(sheet.text(name), r"\d([.,]\d+)?[eE]\+\d+")
        sheet.refuse(name, rounded, "is an id in scientific notation, which loses digits. Export the column as text")
    return feature(sheet, name, Column(kind="category"))


def is_array(sheet: Sheet, name: str) -> bool:
    """Whether the column holds real lists, or the text of JSON's or Python's."""
    if sheet.type_of(name).endswith("]"):
        return True
    test = "bool_and(v LIKE '[%]' AND try_cast(v AS VARCHAR[]) IS NOT NULL)"
    return sheet.type_of(name) == "VARCHAR" and bool(sheet.survey(name, test)[0])


def _list(sheet: Sheet, name: str, column: Column) -> str:
    if sheet.type_of(name).endswith("]"):
        return f"{sheet.require(name)}::VARCHAR[]"
    text = sheet.text(name)
    if is_array(sheet, name):
        return text
    if "separator" not in column.model_fields_set and not sheet.any_value(name, r".*\|.*"):
        for other in ",;":
            fix = f'Write the feature as {{kind: list, separator: "{other}"}}, or as a category if that is one value'
            sheet.refuse(name, f"contains({text}, '{other}')", f"has a '{other}', and no value has a '|'. {fix}")
    return text


def is_nested(sheet: Sheet, name: str) -> bool:
    """Whether the column holds more than a value or a flat list of values."""
    kind = sheet.type_of(name)
    return kind.startswith(("STRUCT", "MAP", "UNION")) or kind.count("[") > 1


def feature(sheet: Sheet, name: str, column: Column) -> str:
    if is_nested(sheet, name):
        raise sheet.error(name, "holds nested values. Flatten it into columns, or move it to data.ignore")
    if column.kind == "list":
        return _list(sheet, name, column)
    if sheet.type_of(name).endswith("]"):
        raise sheet.error(name, f"holds lists, but the spec calls it a {column.kind}. Make it a list there")
    return number(sheet, name) if column.kind == "number" else category(sheet, name)


def label(sheet: Sheet, name: str) -> str:
    text = sheet.text(name)
    yes, no = fits(text, CLICK), fits(text, NO_CLICK)
    problem = "is no label. Every row needs 1 or 0, true or false: recode the column, or remove such rows"
    sheet.refuse(name, f"({yes} OR {no}) IS NOT TRUE", problem)
    return f"{yes}::FLOAT"


def probability(sheet: Sheet, name: str) -> str:
    value = f"try_cast({number(sheet, name)} AS FLOAT)"
    problem = "is no probability. train.teacher_column needs a number from 0 to 1 on every row"
    sheet.refuse(name, f"({value} BETWEEN 0 AND 1) IS NOT TRUE", problem)
    return value
