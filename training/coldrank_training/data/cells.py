"""SQL casts that take a file's way of writing values out of them, so that the encoder sees what a client would send."""

from coldrank.features.values import NO_VALUE
from coldrank.kinds import kind_of
from coldrank.spec import Column, Format
from coldrank_training.data.database import among, fits, literal
from coldrank_training.data.sheet import FLOAT_TYPES, INTEGER_TYPES, Sheet

GROUPING = " '\u00a0\u202f"
CURRENCIES = "$€£¥"
SERIAL_DATES = "BETWEEN 32874 AND 54789"  # the years 1990 to 2049, as a spreadsheet counts days
_SCIENTIFIC = r"-?\d(?:[.,](\d*))?[eE]([+-]\d\d\d?)"
_WRAPPED_LIST = r"\{[^{}:]*\}|(array|tensor)\(\[.*\].*\)"
_EXACT_AS_FLOAT32 = 2**24


def number_pattern(mark: str) -> str:
    """For numbers with this decimal mark, their thousands grouped or not."""
    groups = GROUPING + ("," if mark == "." else ".")
    plain = rf"(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?"
    return rf"[+-]?({plain}|[1-9]\d{{0,2}}([{groups}]\d{{3}})+([{mark}]\d*)?)"


def says_none(text: str) -> str:
    """Whether the text says that there is no number."""
    return among(f"lower({text})", map(str.lower, NO_VALUE))


def says_no_time(text: str) -> str:
    return f"({says_none(text)} OR {text} = 'NaT')"


def without_currency(text: str) -> str:
    sign = f"[{CURRENCIES}]"
    return rf"regexp_replace({text}, '^([+-]?){sign}\pZ?([-.,\d])|(\d)\pZ?{sign}$', '\1\2\3')"


def _numeric(sheet: Sheet, format: Format, name: str, is_amount: bool = False) -> str:
    """The column's text, with each number ungrouped and its decimal mark a point. Other text is left to the encoder."""
    text, mark = sheet.text(name), format.decimal.get(name)
    if not mark:
        return f"CASE WHEN NOT {says_none(text)} THEN {text} END"
    digits = without_currency(text) if is_amount else text
    bare = f"translate({digits}, {literal(mark + ('.' if mark == ',' else ',') + GROUPING)}, '.')"
    return f"CASE WHEN {fits(digits, number_pattern(mark))} THEN {bare} WHEN NOT {says_none(text)} THEN {text} END"


def number(sheet: Sheet, format: Format, name: str) -> str:
    if sheet.is_typed_number(name):
        return f"{sheet.value(name)}::DOUBLE"
    return _numeric(sheet, format, name, is_amount=True)


def is_typed_time(sheet: Sheet, name: str) -> bool:
    return sheet.type_of(name).startswith(("TIMESTAMP", "DATE")) and not sheet.type_of(name).endswith("]")


def time(sheet: Sheet, format: Format, name: str) -> str:
    if sheet.is_typed_number(name) or is_typed_time(sheet, name):
        return sheet.value(name)
    if name in format.decimal:
        return _numeric(sheet, format, name)
    return f"CASE WHEN NOT {says_no_time(sheet.text(name))} THEN {sheet.text(name)} END"


def time_as_number(sheet: Sheet, format: Format, name: str) -> str:
    """Null for a time that is written in another way."""
    return "NULL::DOUBLE" if is_typed_time(sheet, name) else f"try_cast({time(sheet, format, name)} AS DOUBLE)"


def _code(sheet: Sheet, format: Format, name: str) -> str:
    kind = sheet.type_of(name)
    if kind in INTEGER_TYPES:
        return f"{sheet.value(name)}::BIGINT"
    if kind in FLOAT_TYPES:
        return f"{sheet.value(name)}{'::VARCHAR' if kind == 'FLOAT' else ''}::DOUBLE"
    if name not in (format.numeric or ()):
        return sheet.text(name)
    value = _as_double(sheet, name)
    plain = f"CASE WHEN {value} % 1 = 0 THEN {value}::BIGINT::VARCHAR ELSE {value}::VARCHAR END"
    is_scientific = f"{_is_scientific(sheet, name)} AND abs({value}) <= {2**53}"
    return f"CASE WHEN {is_scientific} THEN {plain} ELSE {_numeric(sheet, format, name)} END"


def _as_double(sheet: Sheet, name: str) -> str:
    return f"try_cast(replace({sheet.text(name)}, ',', '.') AS DOUBLE)"


def _is_scientific(sheet: Sheet, name: str) -> str:
    return fits(sheet.require(name) + "::VARCHAR", rf"\s*{_SCIENTIFIC}\s*")


def check_identifier(sheet: Sheet, format: Format, name: str) -> None:
    """An id in scientific notation must show all its digits. No program rounds one below a million."""
    if sheet.type_of(name) == "VARCHAR":
        decimals, exponent = (f"regexp_extract({sheet.text(name)}, '{_SCIENTIFIC}', {group})" for group in (1, 2))
        is_exact = f"try_cast({exponent} AS INTEGER) <= greatest(len({decimals}), 5)"
        is_exact += f" AND abs({_as_double(sheet, name)}) <= {2**53}"
        is_rounded = f"NOT ({is_exact})" if name in (format.numeric or ()) else "true"
        problem = "is an id in scientific notation, which loses digits. Export the column as text"
        sheet.refuse(name, f"{_is_scientific(sheet, name)} AND {exponent} LIKE '+%' AND {is_rounded}", problem)


def _check_float32(sheet: Sheet, name: str) -> None:
    cell, kind = sheet.require(name), sheet.type_of(name)
    largest = f"abs({cell})" if kind == "FLOAT" else f"greatest(list_max({cell}), -list_min({cell}))"
    problem = "is too large to be exact as a float32, so neighbouring ids have merged. Export the column as integers"
    sheet.refuse(name, f"{largest} >= {_EXACT_AS_FLOAT32} AND isfinite({largest})", problem)


def is_array(sheet: Sheet, name: str) -> bool:
    """Whether the column holds real lists, or the text of JSON's, Python's, numpy's or PostgreSQL's."""
    if sheet.type_of(name).endswith("]"):
        return True
    test = f"bool_and(v LIKE '[%]' AND try_cast(v AS VARCHAR[]) IS NOT NULL OR {fits('v', _WRAPPED_LIST)})"
    return sheet.type_of(name) == "VARCHAR" and bool(sheet.survey(name, test)[0])


def _list(sheet: Sheet, name: str, column: Column) -> str:
    element, bracket, _ = sheet.type_of(name).partition("[")
    if bracket:
        return sheet.require(name) + ("" if element in INTEGER_TYPES + FLOAT_TYPES else "::VARCHAR[]")
    text = sheet.text(name)
    has_separator = "separator" in column.model_fields_set or sheet.any_value(name, r".*\|.*")
    if not has_separator and not is_array(sheet, name):
        for other in ",;":
            fix = f'Write the feature as {{kind: list, separator: "{other}"}}, or as a category if that is one value'
            sheet.refuse(name, f"contains({text}, '{other}')", f"has a '{other}', and no value has a '|'. {fix}")
    return text


def _vector(sheet: Sheet, name: str) -> str:
    element, bracket, _ = sheet.type_of(name).partition("[")
    if not bracket:
        return f"{sheet.value(name)}::VARCHAR"
    return sheet.require(name) if element in FLOAT_TYPES else f"try_cast({sheet.require(name)} AS DOUBLE[])"


def is_nested(sheet: Sheet, name: str) -> bool:
    """Whether the column holds more than a value or a flat list of values."""
    kind = sheet.type_of(name)
    return kind.startswith(("STRUCT", "MAP", "UNION")) or kind.count("[") > 1


def feature(sheet: Sheet, format: Format, name: str, column: Column) -> str:
    form = kind_of(column).raw_form
    if is_nested(sheet, name):
        raise sheet.error(name, "holds nested values. Flatten it into columns, or move it to data.ignore")
    if kind_of(column).keyed and sheet.type_of(name).startswith("FLOAT"):
        _check_float32(sheet, name)
    if form == "list":
        return _list(sheet, name, column)
    if form == "vector":
        return _vector(sheet, name)
    if sheet.type_of(name).endswith("]"):
        raise sheet.error(name, f"holds lists, but the spec calls it a {column.kind}. Make it a list there")
    if form == "time":
        return time(sheet, format, name)
    if form == "text":
        return sheet.value(name)
    return number(sheet, format, name) if form == "number" else _code(sheet, format, name)
