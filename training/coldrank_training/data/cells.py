"""SQL casts that take a file's way of writing values out of them, so that the encoder sees what a client would send."""

from coldrank.features.values import NO_VALUE
from coldrank.kinds import kind_of
from coldrank.spec import Column, Format
from coldrank_training.data.database import among, fits, literal
from coldrank_training.data.sheet import FLOAT_TYPES, INTEGER_TYPES, Sheet

GROUPING = " '\u00a0\u202f"


def number_pattern(mark: str) -> str:
    """For numbers with this decimal mark, their thousands grouped or not."""
    groups = GROUPING + ("," if mark == "." else ".")
    plain = rf"(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?"
    return rf"[+-]?({plain}|[1-9]\d{{0,2}}([{groups}]\d{{3}})+([{mark}]\d*)?)"


def says_none(text: str) -> str:
    """Whether the text says that there is no number."""
    return among(f"lower({text})", map(str.lower, NO_VALUE))


def _numeric(sheet: Sheet, format: Format, name: str) -> str:
    """The column's text, with each number ungrouped and its decimal mark a point. Other text is left to the encoder."""
    text, mark = sheet.text(name), format.decimal.get(name)
    if not mark:
        return f"CASE WHEN NOT {says_none(text)} THEN {text} END"
    bare = f"translate({text}, {literal(mark + ('.' if mark == ',' else ',') + GROUPING)}, '.')"
    return f"CASE WHEN {fits(text, number_pattern(mark))} THEN {bare} WHEN NOT {says_none(text)} THEN {text} END"


def number(sheet: Sheet, format: Format, name: str) -> str:
    return f"{sheet.value(name)}::DOUBLE" if sheet.is_typed_number(name) else _numeric(sheet, format, name)


def time(sheet: Sheet, format: Format, name: str) -> str:
    if sheet.is_typed_number(name) or sheet.type_of(name).startswith(("TIMESTAMP", "DATE")):
        return sheet.value(name)
    return _numeric(sheet, format, name) if name in format.decimal else sheet.text(name)


def _code(sheet: Sheet, format: Format, name: str) -> str:
    kind = sheet.type_of(name)
    if kind in INTEGER_TYPES:
        return f"{sheet.value(name)}::BIGINT"
    if kind in FLOAT_TYPES:
        return f"{sheet.value(name)}{'::VARCHAR' if kind == 'FLOAT' else ''}::DOUBLE"
    return _numeric(sheet, format, name) if name in (format.numeric or ()) else sheet.text(name)


def check_identifier(sheet: Sheet, name: str) -> None:
    if sheet.type_of(name) == "VARCHAR":
        rounded = fits(sheet.text(name), r"\d([.,]\d+)?[eE]\+\d+")
        sheet.refuse(name, rounded, "is an id in scientific notation, which loses digits. Export the column as text")


def is_array(sheet: Sheet, name: str) -> bool:
    """Whether the column holds real lists, or the text of JSON's or Python's."""
    if sheet.type_of(name).endswith("]"):
        return True
    test = "bool_and(v LIKE '[%]' AND try_cast(v AS VARCHAR[]) IS NOT NULL)"
    return sheet.type_of(name) == "VARCHAR" and bool(sheet.survey(name, test)[0])


def _list(sheet: Sheet, name: str, column: Column) -> str:
    element, bracket, _ = sheet.type_of(name).partition("[")
    if bracket:
        return sheet.require(name) + ("" if element in INTEGER_TYPES + FLOAT_TYPES else "::VARCHAR[]")
    text = sheet.text(name)
    if (
        "separator" not in column.model_fields_set
        and not sheet.any_value(name, r".*\|.*")
        and not is_array(sheet, name)
    ):
        for other in ",;":
            fix = f'Write the feature as {{kind: list, separator: "{other}"}}, or as a category if that is one value'
            sheet.refuse(name, f"contains({text}, '{other}')", f"has a '{other}', and no value has a '|'. {fix}")
    return text


def is_nested(sheet: Sheet, name: str) -> bool:
    """Whether the column holds more than a value or a flat list of values."""
    kind = sheet.type_of(name)
    return kind.startswith(("STRUCT", "MAP", "UNION")) or kind.count("[") > 1


def feature(sheet: Sheet, format: Format, name: str, column: Column) -> str:
    form = kind_of(column).raw_form
    if is_nested(sheet, name):
        raise sheet.error(name, "holds nested values. Flatten it into columns, or move it to data.ignore")
    if form == "list":
        return _list(sheet, name, column)
    if sheet.type_of(name).endswith("]"):
        raise sheet.error(name, f"holds lists, but the spec calls it a {column.kind}. Make it a list there")
    if form == "text":
        return sheet.value(name)
    return number(sheet, format, name) if form == "number" else _code(sheet, format, name)
