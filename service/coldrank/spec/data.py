"""The `data` section: where the files are and which columns play a role."""

from pydantic import Field

from coldrank.spec.base import Strict


class Csv(Strict):
    """What a reader cannot infer from a text file."""

    decimal: str | None = None
    encoding: str = "utf-8"
    names: tuple[str, ...] | None = None


class Data(Strict):
    train: str
    valid: str | None = None
    test: str | None = None
    users: str | None = None
    items: str | None = None
    user_id: str | None = None
    item_id: str | None = None
    label: str
    time: str | None = None
    ignore: tuple[str, ...] = ()
    negative_rate: float = Field(1.0, gt=0, le=1, description="Share of the negatives that the log kept")
    csv: Csv = Csv()
