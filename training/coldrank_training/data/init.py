"""What `coldrank init` does: from a few choices to a drafted spec, its file, and what to tell the user about it."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ValidationError

from coldrank.errors import SpecError, explain
from coldrank.s3 import is_s3
from coldrank.spec import Csv, Data, Objective, Strict
from coldrank_training.data.draft import Draft, draft_spec
from coldrank_training.data.render import render

_FILES = ("train", "valid", "test", "users", "items")
_COMMA_SEPARATED = BeforeValidator(
    lambda names: ([name.strip() for name in names.split(",")] if isinstance(names, str) else names) if names else None
)
Several = Annotated[tuple[str, ...], BeforeValidator(lambda one: (one,) if isinstance(one, str) else one or ())]
Names = Annotated[tuple[str, ...] | None, _COMMA_SEPARATED]


class InitOptions(Strict):
    """The options of `coldrank init`, under their names. One that may be repeated takes one value or several."""

    train: str | tuple[str, ...]
    valid: str | None = None
    test: str | None = None
    users: str | None = None
    items: str | None = None
    label: Several = ()
    user_id: str | None = None
    item_id: str | None = None
    time: str | None = None
    request_id: str | None = None
    position: str | None = None
    teacher_column: str | None = None
    context: Several = ()
    candidate: Several = ()
    ignore: Several = ()
    negative_rate: float = 1.0
    delimiter: str | None = None
    quote: str = '"'
    encoding: str = "utf-8"
    header: bool = True
    names: Names = None
    user_names: Names = None
    item_names: Names = None
    decimal: str | None = None
    missing: Several = ()
    day_first: bool | None = None
    time_format: str | None = None
    time_unit: str | None = None

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Raises `SpecError`."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise SpecError(explain(error)) from error

    def data(self) -> Data:
        if not self.label and not self.item_id:
            raise SpecError("give --label, or --item-id if every row of the log is a click or a purchase")
        headerless = {"users": self.user_names, "items": self.item_names}
        settings = self.model_dump(include={"label", *Data.model_fields}) | {
            "csv": self.model_dump(include=set(Csv.model_fields)),
            "formats": {role: {"names": names} for role, names in headerless.items() if names},
        }
        try:
            return Data.model_validate(settings)
        except ValidationError as error:
            raise SpecError(explain(error)) from error


def draft_of(options: InitOptions) -> Draft:
    """The paths in its spec are as the options give them: absolute, or relative to the current folder."""
    return draft_spec(options.data(), Path(), options.context, options.candidate, options.teacher_column)


def write_draft(draft: Draft, output: Path) -> None:
    """As commented YAML, whose paths are relative to its own folder."""
    data = draft.spec.data
    moved = {key: _relative(path, output.parent) for key in _FILES if isinstance(path := getattr(data, key), str)}
    listed = {"train": tuple(_relative(path, output.parent) for path in data.train_paths)}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(render(draft, {**listed, **moved}), encoding="utf-8")
    except OSError as error:
        raise SpecError(f"cannot write the spec {output}: {error.strerror}") from error


def described(draft: Draft) -> str:
    """The features by section, and each guess that the user should check."""
    spec = draft.spec
    lines = ["The model will read these features:"]
    lines += [f"  {section}: {', '.join(features)}" for section, features in spec.features if features]
    if len(spec.data.labels) > 1:
        further = (f"{name} ({_in_words(each)})" for name, each in spec.data.further_labels.items())
        lines.append(f"labels: {', '.join([f'{spec.data.label} (the main one)', *further])}")
    if spec.data.position:
        lines.append(f"position: {spec.data.position}")
    if spec.data.formats:
        lines.append("\nHow the files are written (data.formats):")
    lines += [f"  {role}: {each.model_dump_json(exclude_defaults=True)}" for role, each in spec.data.formats.items()]
    for title, remarks in (("Check these", draft.notes), ("Set aside, so they are no features", draft.ignored)):
        if remarks:
            lines.append(f"\n{title}:")
        for remark in dict.fromkeys(remarks.values()):
            lines.append(f"  {', '.join(name for name in remarks if remarks[name] == remark)}\n      {remark}")
    if not spec.data.label:
        lines.append("\nThere is no --label, so every row counts as a positive, and training draws the negatives.")
    if draft.possible_labels:
        lines.append(
            f"Did you forget --label? These columns look like labels: {', '.join(draft.possible_labels)}.\n"
            "If the log also has items that were shown and not chosen, name the column that tells them apart."
        )
    if not spec.features.item and not spec.features.candidate:
        lines.append(
            "\nNo column describes the item, so all the candidates of a request would get one score.\n"
            "Give --item-id, or move the item's columns under features.item in the spec."
        )
    return "\n".join(lines)


def _in_words(objective: Objective) -> str:
    kind = "a number" if objective.kind == "number" else "binary"
    return f"{kind}, only ever after {objective.after}" if objective.after else kind


def _relative(pattern: str, folder: Path) -> str:
    """A path as seen from the spec's folder. Links to folders are followed first, or `..` could lead elsewhere."""
    if is_s3(pattern):
        return pattern
    path = Path(pattern).expanduser()
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
