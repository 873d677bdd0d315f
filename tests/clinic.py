"""A small clinic: two desk questions, three blood tests on one draw, and a scan."""

import numpy as np
import pandas as pd

_rng = np.random.default_rng(0)
X = pd.DataFrame(_rng.normal(size=(300, 6)), columns=["age", "bmi", "TSH", "T3", "TT4", "scan"])
REAL = (X @ [0.6, 0.4, 2, 1.2, 1, 0.7] + _rng.normal(size=300)).to_numpy()
LABELS = np.where(REAL > 2, "sick", "well")
PRICES = {
    "costs": {"age": 1, "bmi": 1, "TSH": 3, "T3": 2, "TT4": 2.5, "scan": 12},
    "setups": {"draw": ["TSH", "T3", "TT4"], "visit": ["TSH", "scan"]},
    "setup_costs": {"draw": 20, "visit": 4},
}


def bill(names, in_hand=()):
    """Add up a bill by hand."""
    needed = [s for s, own in PRICES["setups"].items() if set(own) & set(names)]
    unpaid = [s for s in needed if not set(PRICES["setups"][s]) & set(in_hand)]
    return sum(PRICES["costs"][n] for n in names) + sum(PRICES["setup_costs"][s] for s in unpaid)
