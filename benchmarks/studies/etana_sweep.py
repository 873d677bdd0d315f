"""How accuracy and the features read follow the number of bins and the cost of a feature."""

from benchmarks.report import table
from benchmarks.studies.etana_accuracy import cross_validate, data
from jaxsel import ETANAClassifier

SWEEPS = {"bins": [2, 4, 8, 16], "costs": [0.1, 0.03, 0.01, 0.003, 0.001]}


def main():
    for option, values in SWEEPS.items():
        rows = []
        for name in ("mll", "breast cancer"):
            X, y = data(name)
            results = [
                cross_validate(ETANAClassifier(model="naive_bayes", **{option: v}), X, y)
                for v in values
            ]
            rows.append([name, *(f"{1 - error:.3f} ({read:.1f})" for error, read, *_ in results)])
        print(f"Accuracy (features read)\n\n{table([option, *values], rows)}\n")


if __name__ == "__main__":
    main()
