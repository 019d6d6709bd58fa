"""The whole spec, and the checks that span its sections."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, Self

from pydantic import model_validator

from coldrank.errors import suggest
from coldrank.kinds import kind_of
from coldrank.spec.base import Strict
from coldrank.spec.data import Data
from coldrank.spec.features import (
    COLUMN_SECTIONS,
    SECTIONS,
    Clock,
    Column,
    Counter,
    ExactColumn,
    Feature,
    Features,
    History,
    Match,
    Related,
    Section,
    Similarity,
    Since,
    is_timed,
    operands,
)
from coldrank.spec.settings import Model, Train

# Where a feature is computed: once per request (user and context), once per item, or once per candidate.
Side = Literal["user", "item", "pair"]
VERSION = 1
_CANDIDATE_KINDS = ("number", "category", "list")


@cache
def _column(kind: str, max_length: int | None = None) -> Column:
    return Column(kind=kind, max_length=max_length)


@cache
def _exact(column: Column) -> Column:
    return ExactColumn.model_validate(column.model_dump())


class Spec(Strict):
    version: int = VERSION
    data: Data
    features: Features
    model: Model = Model()
    train: Train = Train()

    def all_features(self) -> dict[str, Feature]:
        return {name: feature for _, name, feature in self.features.placed()}

    def columns(self, *sections: Section) -> dict[str, Column]:
        """The raw columns of these sections, by default of all.

        An id is one even when it is no feature, as is what a `since` reads.
        """
        sections = sections or COLUMN_SECTIONS
        ids = {"user": self.data.user_id, "item": self.data.item_id}
        found = {name: _column("category") for section in sections if (name := ids.get(section))}
        for section, name, feature in self.features.placed():
            if section in sections and isinstance(feature, Column):
                found[name] = feature
            elif section in sections and isinstance(feature, Since) and feature.since not in self.all_features():
                found.setdefault(feature.since, _column("time"))
        return self._as_read(found)

    def vectors(self, *sections: Section) -> dict[str, Column]:
        """The vector columns of these sections, by default of all."""
        return {name: column for name, column in self.columns(*sections).items() if kind_of(column).is_vector}

    def with_lengths(self, widths: Mapping[str, int]) -> "Spec":
        """A copy in which each vector has its length, so that whatever reads the spec refuses any other."""
        if not self.vectors():
            return self
        features = self.features.model_dump()
        for section in COLUMN_SECTIONS:
            for name, column in self.vectors(section).items():
                length = column.length or widths.get(name)
                features[section][name] = {"kind": column.kind, "length": length, "components": column.components}
        return self.model_copy(update={"features": Features.model_validate(features)})

    def histories(self) -> dict[str, History]:
        return {name: feature for name, feature in self.features.user.items() if isinstance(feature, History)}

    def inputs(self, *sections: Section) -> dict[str, Column]:
        """What the encoder reads in these sections, by default in all: the raw columns, and each history as a list."""
        sections = sections or COLUMN_SECTIONS
        lists = {name: _column("list", history.length) for name, history in self.histories().items()}
        return self.columns(*sections) | (self._as_read(lists) if "user" in sections else {})

    def accepted_columns(self) -> set[str]:
        """All that a request or a write may hold: the inputs, and the log's other columns."""
        data = self.data
        named = (*data.ignore, *data.labels, data.position, data.time, data.request_id, self.train.teacher_column)
        return {*self.inputs(), *filter(None, named)}

    def _as_read(self, columns: dict[str, Column]) -> dict[str, Column]:
        return {name: _exact(column) for name, column in columns.items()} if self.data.exact_accents else columns

    def side(self, name: str) -> Side:
        """The side of an input or of a feature."""
        if name in self.columns("item"):
            return "item"
        if name in self.inputs("user", "context"):
            return "user"
        if name in self.columns("candidate"):
            return "pair"
        feature = self.all_features()[name]
        if isinstance(feature, Clock | Related):
            return "user" if isinstance(feature, Clock) else "pair"
        sides = {self.side(operand) for operand in operands(feature)}
        return sides.pop() if len(sides) == 1 else "pair"

    @property
    def is_taught(self) -> bool:
        """Whether training distils a teacher. A log of positives is learned on the whole catalog as it is."""
        return self.train.teacher == "din" or (self.train.teacher == "ensemble" and self.data.label is not None)

    def with_settings(self, section: Literal["model", "train"], **changes: Any) -> "Spec":
        """A copy with some `model` or `train` settings changed."""
        document = self.model_dump()
        return Spec.model_validate(document | {section: document[section] | changes})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.version != VERSION:
            raise ValueError(f"version: this release reads spec version {VERSION}, not {self.version}")
        self._check_roles()
        names = [name for _, name, _ in self.features.placed()]
        if not names:
            raise ValueError("features: name at least one")
        for section, name, feature in self.features.placed():
            if problem := "is named twice" if names.count(name) > 1 else self._problem(section, name, feature):
                raise ValueError(f"features.{section}.{name}: {problem}")
        return self

    def _check_roles(self) -> None:
        data = self.data
        named = (*data.labels, data.user_id, data.item_id, data.request_id, data.time, data.position)
        roles = [name for name in named if name]
        if len(set(roles)) < len(roles) or not all(data.labels):
            raise ValueError("data: label, position, user_id, item_id, request_id and time must be different columns")
        self._check_objectives()
        if not data.label:
            if not data.item_id:
                raise ValueError("data: without a label every row is a positive, so data.item_id must name its item")
            if data.negative_rate < 1 or self.train.teacher_column or data.position:
                raise ValueError("data.label: is needed with data.negative_rate, data.position or train.teacher_column")
        for table, key in (("users", "user_id"), ("items", "item_id")):
            if getattr(data, table) and not getattr(data, key):
                raise ValueError(f"data.{table}: needs data.{key}, the column to join on")

    def _check_objectives(self) -> None:
        data = self.data
        for name, objective in data.objectives.items():
            where = f"data.objectives.{name}"
            if name not in data.labels:
                raise ValueError(f"{where}: is not in data.label{suggest(name, data.labels)}")
            if name == data.label and (objective.after or objective.kind != "binary"):
                raise ValueError(f"{where}: the first label is binary and follows no other; put a click first")
            earlier = data.labels[: data.labels.index(name)]
            binary = [each for each in earlier if each not in data.objectives or data.objectives[each].kind == "binary"]
            if objective.after and objective.after not in binary:
                raise ValueError(f"{where}.after: expected an earlier binary label, which is {' or '.join(binary)}")

    def _problem(self, section: Section, name: str, feature: Feature) -> str | None:
        data = self.data
        if name in (*data.labels, self.train.teacher_column):
            return "is what the model learns to predict, so it cannot be a feature"
        if name == data.position:
            return "is the position, which is known only after ranking, so it cannot be a feature"
        if name == data.request_id:
            return "is the request id, which is never a feature"
        if name in data.ignore:
            return "is also in data.ignore; keep it in one place"
        for home, key in (("user", data.user_id), ("item", data.item_id)):
            if name == key and (section != home or getattr(feature, "kind", None) != "category"):
                return f"is the {home} id, so it must be a category under features.{home}"
        if section == "candidate":
            return self._candidate_problem(feature)
        if isinstance(feature, Column):
            homes = "user, context, candidate or item"
            return f"is a plain column, which belongs under {homes}" if section == "cross" else None
        if (isinstance(feature, Counter | History) or is_timed(feature)) and not data.time:
            return "needs data.time, to know when each row happened"
        if isinstance(feature, Clock):
            return None if section == "context" else "a clock belongs under features.context"
        if isinstance(feature, Since):
            return self._since_problem(section, feature)
        if isinstance(feature, Related):
            return self._related_problem(section, feature)
        if isinstance(feature, History):
            return self._history_problem(section, feature)
        if isinstance(feature, Similarity):
            return self._similarity_problem(section, feature)
        return self._cross_problem(section, name, feature)

    def _candidate_problem(self, feature: Feature) -> str | None:
        if not isinstance(feature, Column):
            return "is no plain column. A combine or a counter of a candidate's value belongs under features.cross"
        if feature.kind not in _CANDIDATE_KINDS:
            return f"is a {feature.kind}, and a candidate's value is a number, a category or a list"
        if feature.hash_buckets:
            return "hash_buckets does not apply to a candidate's value"
        if not self.data.label:
            return (
                "needs data.label. In a log of positives only the chosen items have such values, and the negatives "
                "that training draws have none, so the values would give the label away. Move it to data.ignore"
            )
        return None

    def _history_problem(self, section: Section, feature: History) -> str | None:
        if section != "user" or not self.data.user_id:
            return "a history belongs under features.user and needs data.user_id"
        sources = [name for name, column in self.columns("item").items() if kind_of(column).keyed]
        if feature.history not in sources:
            return f"{feature.history!r} is no category or list of the item{suggest(feature.history, sources)}"
        return None

    def _since_problem(self, section: Section, feature: Since) -> str | None:
        data, name = self.data, feature.since
        if section == "cross":
            return "belongs under user, context or item, wherever its column does"
        if name in (*data.labels, data.position, data.time, data.request_id):
            return f"{name!r} has a role under data; name a column such as the time at which the item was published"
        if [other for other in SECTIONS if name in self.columns(other)] != [section]:
            return f"{name!r} is no column of features.{section} alone"
        if (kind := self.columns(section)[name].kind) != "time":
            return f"{name!r} is a {kind}; make it a time, or take it out of the features"
        return None

    def _related_problem(self, section: Section, feature: Related) -> str | None:
        if section != "cross" or not self.data.user_id:
            return "related items belong under features.cross, and need data.user_id"
        sources = [name for name, column in self.columns("item").items() if kind_of(column).is_category]
        if feature.related not in sources:
            return f"{feature.related!r} is no category of the item{suggest(feature.related, sources)}"
        return None

    def _similarity_problem(self, section: Section, feature: Similarity) -> str | None:
        if section != "cross":
            return "a similarity belongs under features.cross"
        items, histories = self.vectors("item"), self.histories()
        asking = [
            *self.vectors("user", "context"),
            *(n for n in histories if histories[n].history == self.data.item_id),
        ]
        for operand in feature.similarity:
            if operand not in (known := [*items, *asking]):
                return f"{operand!r} is neither a vector nor a history of the item id{suggest(operand, known)}"
        if sum(operand in items for operand in feature.similarity) != 1:
            return "needs one vector of the item, and one of the user or the context, or a history of the item id"
        return None

    def _cross_problem(self, section: Section, name: str, feature: Feature) -> str | None:
        inputs = self.inputs()
        if len(set(operands(feature))) < len(operands(feature)):
            return "names a column twice"
        for operand in operands(feature):
            if operand not in inputs:
                return f"{operand!r} is no column under user, context, candidate or item{suggest(operand, inputs)}"
            if operand in self.columns("candidate") and isinstance(feature, Match):
                return f"{operand!r} is a candidate's value, which a match cannot read; use a combine"
            if operand in self.columns("candidate") and section != "cross":
                return f"{operand!r} is a candidate's value, so this belongs under features.cross"
            if operand in self.vectors():
                return f"{operand!r} is a vector, which only a similarity reads"
            if isinstance(feature, Match | Counter) and not kind_of(inputs[operand]).keyed:
                return f"{operand!r} is a {inputs[operand].kind}; a match or a counter reads categories and lists"
            if isinstance(feature, Counter) and operand in self.histories():
                return f"{operand!r} is a history; a counter counts raw columns"
        if section != "cross" and self.side(name) != ("item" if section == "item" else "user"):
            return "reads the other side's columns, so it belongs under features.cross"
        return None
