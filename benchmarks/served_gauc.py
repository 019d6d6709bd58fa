"""Any bundle's GAUC over HTTP, beside the offline figure: python benchmarks/served_gauc.py BUNDLE TEST.parquet"""

import argparse
from pathlib import Path

import pyarrow.parquet as pq

from coldrank.bundle.bundle import Bundle
from quality.figures import gauc
from quality.served import scores_by_user


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("log", type=Path)
    options = parser.parse_args()
    bundle, rows = Bundle(options.bundle), pq.read_table(options.log).to_pylist()
    served = gauc(rows, scores_by_user(options.bundle, rows), bundle.spec.data.user_id, bundle.spec.data.label).mean()
    print(f"{bundle.card.model}: GAUC {served:.4f} over HTTP, {bundle.card.quality['test'].gauc:.4f} offline")


if __name__ == "__main__":
    main()
