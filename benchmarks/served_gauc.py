"""GAUC scored over HTTP, beside the offline figure: python benchmarks/served_gauc.py BUNDLE TEST.parquet

Requests carry only ids and the context, as a client's would, and scikit-learn computes each user's AUC.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import duckdb
import numpy as np
import orjson
from sklearn.metrics import roc_auc_score

from coldrank.bench.server import serving
from coldrank.bundle.bundle import Bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("log", type=Path)
    options = parser.parse_args()
    bundle = Bundle(options.bundle)
    data, context = bundle.spec.data, list(bundle.spec.columns("context"))
    log = {name: column.tolist() for name, column in duckdb.read_parquet(str(options.log)).fetchnumpy().items()}
    requests = defaultdict(list)
    for row, asker in enumerate(zip(*(log[name] for name in (data.user_id, *context)), strict=True)):
        requests[asker].append(row)

    by_user = defaultdict(list)
    with serving(options.bundle) as server:
        for (user, *values), rows in requests.items():
            items = [log[data.item_id][row] for row in rows]
            body = {"user": {data.user_id: user}, "context": dict(zip(context, values, strict=True)), "items": items}
            scores = orjson.loads(server.call("/score", orjson.dumps(body))[1])["scores"]
            by_user[user] += zip((log[data.label][row] for row in rows), scores, strict=True)
    mixed = [pairs for pairs in by_user.values() if len({label for label, _ in pairs}) == 2]
    gauc = np.average([roc_auc_score(*zip(*pairs, strict=True)) for pairs in mixed], weights=list(map(len, mixed)))
    print(f"{bundle.card.model}: GAUC {gauc:.4f} over HTTP, {bundle.card.quality['test'].gauc:.4f} offline")


if __name__ == "__main__":
    main()
