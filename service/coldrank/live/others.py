"""What a write owes to the other versions of a split or a shadow. It is read with the main version's spec."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import StateError
from coldrank.events.batch import Events
from coldrank.live import checkpoints
from coldrank.live.features import LiveFeatures
from coldrank.live.histories import with_histories
from coldrank.live.rows import Row
from coldrank.live.store import Store
from coldrank.spec import Spec

log = logging.getLogger("coldrank")


@dataclass(frozen=True)
class OtherVersions:
    columns: frozenset[str] = frozenset()  # that only they have. A write keeps those values for them, unread
    versions: Sequence[tuple[Spec, Callable[[], LiveFeatures]]] = ()  # each one's spec, and its `latest`

    def add_histories(self, rows: dict[int, Row], events: Events, main: FeatureSnapshot, store: Store) -> None:
        """Add to the users' new `rows` each history that the main version lacks, or keeps shorter."""
        kept = dict(main.spec.histories())
        for spec, latest in self.versions if events["label"].any() else ():
            own = {
                name: history
                for name, history in spec.histories().items()
                if name not in kept or (history.history == kept[name].history and history.length > kept[name].length)
            }
            if not own:
                continue
            with _apart():
                live = latest()
                for user, row in with_histories(live.read(events), live.snapshot, store)[1].items():
                    merged = rows.setdefault(user, row)
                    for name in own:
                        merged["values"][name] = row["values"][name]
                        merged.setdefault("sources", {})[name] = row["sources"][name]
                        merged.setdefault("ties", {})[name] = row["ties"][name]
            kept |= own

    def checkpoint(self, store: Store, due: Callable[[FeatureSnapshot], bool]) -> None:
        """Save the counters of those for which that is `due`, before events are dropped or blanked."""
        for _, latest in self.versions:
            with _apart():
                if (live := latest()).snapshot.counts and due(live.snapshot):
                    checkpoints.save(live, store)


@contextmanager
def _apart() -> Iterator[None]:
    """A fault of another version's, which may be a mere shadow, does not fail the write."""
    try:
        yield
    except StateError:
        raise
    except Exception:
        log.exception("A version in a split or a shadow could not take in a write")
