"""The whole spec, and the checks that span its sections."""

from typing import Any, Literal, Self

from pydantic import model_validator

from coldrank.errors import suggest
from coldrank.kinds import kind_of
from coldrank.spec.base import Strict
from coldrank.spec.data import Data
from coldrank.spec.features import Column, Counter, Feature, Features, History, Match, Section, operands
from coldrank.spec.settings import Model, Train

# Where a feature is computed: once per request (user and context), once per item, or once per candidate.
Side = Literal["user", "item", "pair"]
VERSION = 1


class Spec(Strict):
    version: int = VERSION
    data: Data
    features: Features
    model: Model = Model()
    train: Train = Train()

    def all_features(self) -> dict[str, Feature]:
        return {name: feature for _, name, feature in self.features.placed()}

    def columns(self, *sections: Section) -> dict[str, Column]:
        """The raw columns of these sections. An id is one even when it is no feature."""
        ids = {"user": self.data.user_id, "item": self.data.item_id}
        found = {name: Column(kind="category") for section in sections if (name := ids.get(section))}
        for section, name, feature in self.features.placed():
            if section in sections and isinstance(feature, Column):
                found[name] = feature
        return found

    def histories(self) -> dict[str, History]:
        return {name: feature for name, feature in self.features.user.items() if isinstance(feature, History)}

    def inputs(self, *sections: Section) -> dict[str, Column]:
        """What the encoder reads in these sections: the raw columns, and each history as a user's list."""
        lists = {name: Column(kind="list", max_length=history.length) for name, history in self.histories().items()}
        return self.columns(*sections) | (lists if "user" in sections else {})

    def side(self, name: str) -> Side:
        """The side of an input or of a feature."""
        if name in self.columns("item"):
            return "item"
        if name in self.inputs("user", "context"):
            return "user"
        sides = {self.side(operand) for operand in operands(self.all_features()[name])}
        return sides.pop() if len(sides) == 1 else "pair"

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
        roles = [name for name in (data.label, data.user_id, data.item_id, data.time) if name]
        if len(set(roles)) < len(roles):
            raise ValueError("data: label, user_id, item_id and time must be different columns")
        for table, key in (("users", "user_id"), ("items", "item_id")):
            if getattr(data, table) and not getattr(data, key):
                raise ValueError(f"data.{table}: needs data.{key}, the column to join on")

    def _problem(self, section: Section, name: str, feature: Feature) -> str | None:
        data = self.data
        if name in (data.label, self.train.teacher_column):
            return "is what the model learns to predict, so it cannot be a feature"
        if name in data.ignore:
            return "is also in data.ignore; keep it in one place"
        for home, key in (("user", data.user_id), ("item", data.item_id)):
            if name == key and (section != home or getattr(feature, "kind", None) != "category"):
                return f"is the {home} id, so it must be a category under features.{home}"
        if isinstance(feature, Column):
            return "is a plain column, which belongs under user, context or item" if section == "cross" else None
        if isinstance(feature, Counter | History) and not data.time:
            return "needs data.time, to know what came before each row"
        if isinstance(feature, History):
            return self._history_problem(section, feature)
        return self._cross_problem(section, name, feature)

    def _history_problem(self, section: Section, feature: History) -> str | None:
        if section != "user" or not self.data.user_id:
            return "a history belongs under features.user and needs data.user_id"
        sources = [name for name, column in self.columns("item").items() if kind_of(column).keyed]
        if feature.history not in sources:
            return f"{feature.history!r} is no category or list of the item{suggest(feature.history, sources)}"
        return None

    def _cross_problem(self, section: Section, name: str, feature: Feature) -> str | None:
        inputs = self.inputs("user", "context", "item")
        if len(set(operands(feature))) < len(operands(feature)):
            return "names a column twice"
        for operand in operands(feature):
            if operand not in inputs:
                return f"{operand!r} is no column under user, context or item{suggest(operand, inputs)}"
            if isinstance(feature, Match | Counter) and not kind_of(inputs[operand]).keyed:
                return f"{operand!r} is a {inputs[operand].kind}; a match or a counter reads categories and lists"
            if isinstance(feature, Counter) and operand in self.histories():
                return f"{operand!r} is a history; a counter counts raw columns"
        if section != "cross" and self.side(name) != ("item" if section == "item" else "user"):
            return "reads the other side's columns, so it belongs under features.cross"
        return None
