"""A tour of the four families on data that scikit-learn bundles."""

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split

import jaxsel

GROUPS = {
    "age and sex": [0, 1],
    "body mass": [2],
    "blood pressure": [3],
    "cholesterol": [4, 5, 6, 7],
    "triglycerides": [8],
    "blood sugar": [9],
}
COSTS = [1, 2, 3, 20, 10, 5]


def main() -> None:
    """Print the device, and one fit of each family with its held-out score."""
    print(f"jaxsel {jaxsel.__version__} on {jax.devices()[0].device_kind}")
    diabetes = load_diabetes()
    names = np.array(diabetes.feature_names)
    X, X_test, y, y_test = train_test_split(diabetes.data, diabetes.target, random_state=1)

    print("\nAnytime: predict diabetes progression at any budget (the costs are illustrative)")
    model = jaxsel.AnytimeRegressor(groups=GROUPS, costs=COSTS).fit(X, y)
    print(f"  {'step':<6}{'group':<16}{'cumulative cost':>16}{'held-out R2':>14}")
    stages = ["-", *model.order_], model.cumulative_cost_, model.staged_predict(X_test)
    for step, (group, cost, prediction) in enumerate(zip(*stages, strict=True)):
        print(f"  {step:<6}{group:<16}{cost:>16g}{r2_score(y_test, prediction):>14.3f}")

    for title, selector in (
        ("FoBa: the subset that the extended BIC prefers", jaxsel.FoBaRegressor()),
        ("Sparse boosting: stopped by its own criterion", jaxsel.SparseBoostRegressor()),
    ):
        selector.fit(X, y)
        print(f"\n{title}\n  {', '.join(names[selector.support_])}", end="; ")
        print(f"held-out R2 {selector.score(X_test, y_test):.3f}")

    print("\nETANA: diagnose each breast tumour from as few of 30 measurements as it needs")
    X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=1)
    decision = jaxsel.ETANAClassifier().fit(X, y).decide(X_test)
    read, accuracy = decision.n_features, np.mean(decision.label == y_test)
    print(f"  {read.mean():.2f} read on average, and {read.max()} at most", end="; ")
    print(f"held-out accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
