"""The kinds of raw column. Each is one class, which `register` makes known to specs, training and serving."""

from coldrank.kinds.base import KINDS, ColumnKind, Fitted, Tokens, kind_of, recognised, register
from coldrank.kinds.category import Category
from coldrank.kinds.lists import List
from coldrank.kinds.number import Number
from coldrank.kinds.text import Text
from coldrank.kinds.time import Time
from coldrank.kinds.vector import Vector

register(Category)
register(Number)
register(List)
register(Time)
register(Text)
register(Vector)

__all__ = ["KINDS", "ColumnKind", "Fitted", "Tokens", "kind_of", "recognised", "register"]
