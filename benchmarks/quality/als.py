"""A peer for logs of positives: the alternating least squares of the library implicit."""

from itertools import product
from typing import Any

import numpy as np
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from quality import figures
from quality.figures import Figure
from quality.logs import Log, Row

_FACTORS, _PENALTIES, _HALF_LIFE_DAYS = (64, 128), (10, 60, 200), (30, 120)


class _Past:
    """Some rows as a matrix of users by items."""

    def __init__(self, rows: list[Row]) -> None:
        users, self._rows = np.unique([row["user_id"] for row in rows], return_inverse=True)
        self._items, self._columns = np.unique([str(row["item_id"]) for row in rows], return_inverse=True)
        self._places = {user: at for at, user in enumerate(users.tolist())}
        times = np.array([row["time"] for row in rows], "datetime64[s]")
        self._days_old = (times.max() - times) / np.timedelta64(1, "D")

    def figures(self, chosen: dict[Any, set[str]], setting: tuple[int, int, int], seed: int) -> dict[str, Figure]:
        """The confidence grows with the root of a faded count. A user's earlier items stay among the candidates."""
        factors, penalty, half_life = setting
        counts = csr_matrix((0.5 ** (self._days_old / half_life), (self._rows, self._columns)), dtype=np.float32).sqrt()
        model = AlternatingLeastSquares(
            factors, penalty, alpha=10, iterations=10, use_gpu=False, num_threads=1, random_state=seed
        )
        model.fit(counts, show_progress=False)
        users = np.array([self._places[user] for user in chosen])
        best, _ = model.recommend(users, counts[users], N=figures.TOP, filter_already_liked_items=False)
        return figures.over_the_catalog(chosen, self._items[best].tolist())


@threadpool_limits.wrap(limits=1)
def als_figures(log: Log, seed: int) -> tuple[dict[str, Figure], str]:
    """Tuned on the validation rows, and then fitted again with them. Also says which setting won."""
    past, chosen = _Past(log.rows("train")), log.chosen("valid")
    best = max(
        product(_FACTORS, _PENALTIES, _HALF_LIFE_DAYS),
        key=lambda setting: sum(figure.mean() for figure in past.figures(chosen, setting, seed).values()),
    )
    found = _Past(log.rows("train", "valid")).figures(log.chosen(), best, seed)
    return found, "{} factors, penalty {}, half-life {} days".format(*best)
