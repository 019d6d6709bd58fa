"""A drafted spec as YAML, with its reasons as comments."""

from io import StringIO
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from coldrank.spec import Clock, Combine, Counter, Feature, History, Match, Related, Similarity, Since
from coldrank_training.data.draft import Draft

_HEADING = "Drafted by `coldrank init`. Check the kinds and the ignored columns, then run `coldrank train`."
_FLAGS_IN_OLD_YAML = {"yes", "no", "on", "off", "y", "n"}


def render(draft: Draft, paths: dict[str, str | tuple[str, ...]]) -> str:
    """`paths` holds the files of the `data` section, as seen from where the spec will be."""
    settings = draft.spec.data.model_dump(exclude_defaults=True, exclude={"ignore", "formats"})
    data = CommentedMap({key: _inline(paths.get(key, value)) for key, value in settings.items()})
    if position_note := draft.notes.get(draft.spec.data.position or ""):
        data.yaml_add_eol_comment(position_note, "position", column=0)
    if draft.spec.data.formats:
        data["formats"] = {
            role: _inline(each.model_dump(exclude_defaults=True)) for role, each in draft.spec.data.formats.items()
        }
    if draft.ignored:
        data["ignore"] = CommentedSeq(map(_inline, draft.ignored))
        for at, reason in enumerate(draft.ignored.values()):
            data["ignore"].yaml_add_eol_comment(reason, at, column=0)
    features = CommentedMap()
    for section, name, feature in draft.spec.features.placed():
        features.setdefault(section, CommentedMap())[_inline(name)] = _inline(feature.model_dump(exclude_defaults=True))
        if comment := draft.notes.get(name) or _meaning(
            feature, "clicks and views" if draft.spec.data.label else "events"
        ):
            features[section].yaml_add_eol_comment(comment, name, column=0)
    document = CommentedMap(data=data, features=features)
    if teacher := draft.spec.train.teacher_column:
        document["train"] = _inline({"teacher_column": teacher})
    document.yaml_set_start_comment(_HEADING)
    writer, text = YAML(), StringIO()
    writer.indent(sequence=4, offset=2)
    writer.width = 2**30
    writer.dump(document, text)
    return text.getvalue()


def _meaning(feature: Feature, counted: str) -> str | None:
    """What a derived feature tells the model."""
    match feature:
        case Counter(half_lives=()):
            return f"earlier {counted}"
        case Counter():
            return f"recent {counted}, and the time since the first and the last"
        case Related():
            return "how the candidate goes with what the user chose lately"
        case Since():
            return "the time that has passed since then"
        case Clock(clock=part):
            return f"the request's {part}, in UTC"
        case History():
            return "of the items that the user chose last"
        case Combine():
            return "an embedding for each frequent combination"
        case Similarity():
            return "how alike their vectors are"
        case Match():
            return "the values that the two share"
    return None


def _inline(value: Any) -> Any:
    """A value that is written on one line, and that every YAML reader takes for what it is."""
    if isinstance(value, str):
        is_plain = value.isprintable() and value.lower() not in _FLAGS_IN_OLD_YAML and not {"?", ":"} & set(value)
        return value if is_plain else DoubleQuotedScalarString(value)
    if isinstance(value, dict):
        value = CommentedMap({_inline(key): _inline(entry) for key, entry in value.items()})
    elif isinstance(value, list | tuple):
        value = CommentedSeq(map(_inline, value))
    else:
        return value
    value.fa.set_flow_style()
    return value
