"""The spec: which files to read, which features to build, and how to train."""

from coldrank.spec.base import Strict
from coldrank.spec.data import Csv, Data, Format, Objective
from coldrank.spec.features import (
    COLUMN_SECTIONS,
    Clock,
    Column,
    Combine,
    Counter,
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
from coldrank.spec.file import load_spec
from coldrank.spec.root import Side, Spec
from coldrank.spec.settings import Model, Train

__all__ = [
    "COLUMN_SECTIONS",
    "Clock",
    "Column",
    "Combine",
    "Counter",
    "Csv",
    "Data",
    "Feature",
    "Features",
    "Format",
    "History",
    "Match",
    "Model",
    "Objective",
    "Related",
    "Section",
    "Side",
    "Similarity",
    "Since",
    "Spec",
    "Strict",
    "Train",
    "is_timed",
    "load_spec",
    "operands",
]
