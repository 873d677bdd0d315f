"""ETANA under the real prices of medical tests, in Canadian dollars (compiled by Peter Turney)."""

from benchmarks.datasets import load
from benchmarks.report import table
from benchmarks.studies.etana_accuracy import cross_validate
from jaxsel import ETANAClassifier, FETANAClassifier


def main():
    rows = []
    for name in ("heart", "thyroid"):
        data = load(name)
        X, y, prices = data["X"], data["y"].astype(int), data["group_costs"]
        for error_cost in (100, 1000, 10000):
            # Only the ratio of the two costs matters, so an error is the unit.
            options = {"groups": data["groups"], "costs": prices / error_cost}
            models = [
                ETANAClassifier(model="naive_bayes", **options),
                ETANAClassifier(model="naive_bayes", **options, order="adaptive"),
                FETANAClassifier(**options, random_state=0),
                ETANAClassifier(model="naive_bayes", **options | {"costs": 1e-9}),
            ]
            results = [cross_validate(model, X, y) for model in models]
            cells = [f"{1 - error:.3f} (${cost * error_cost:.0f})" for error, _, cost, _ in results]
            cells[-1] = f"{1 - results[-1][0]:.3f}"
            rows.append([name, f"${error_cost}", *cells, f"${prices.sum():.0f}"])
    header = ["data", "an error costs", "ETANA", "adaptive", "F-ETANA", "if free", "all tests"]
    print(f"Accuracy (mean spent on tests)\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
