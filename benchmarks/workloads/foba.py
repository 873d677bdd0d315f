"""FoBa for classes and survival beside abess and skscope, and for a CRF beside crfsuite."""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax
from sklearn.preprocessing import scale

from benchmarks.datasets import classes_of, load, sensor_days, synthetic
from benchmarks.workload import Answer, Case, Contender, Workload, shapes
from jaxsel import FoBaClassifier, FoBaCRF, FoBaRegressor, foba, losses

L1_PENALTIES = np.geomspace(100, 0.1, 10)
MFEAT = (2000, 649)
KASTEREN_DAYS = 13


def _logistic(dtype, *, n, p, s):
    X, y = synthetic(n, p, s, dtype=dtype, logistic=True)

    def answer(coef, intercept=0.0):
        coef = np.ravel(coef)
        z = X @ coef + np.asarray(intercept)
        loss = np.mean(np.logaddexp(0, z) - y * z)
        return Answer(loss=float(loss), support=np.flatnonzero(coef).tolist())

    def of_model(model):
        return answer(model.coef_, model.intercept_)

    def kernel():
        data = jax.device_put((X, y))
        return Contender(
            run=lambda: foba.fit(*data, loss="logistic", max_features=s),
            answer=lambda path: answer(path.params, path.intercept),
        )

    def by_abess():
        import abess

        return abess.LogisticRegression(support_size=[s], thread=0).fit(X, y)

    def by_skscope():
        from skscope import FobaSolver

        def loss(params):
            z = X @ params
            return jnp.mean(jnp.logaddexp(0, z) - y * z)

        return FobaSolver(p, s, use_gradient=True).solve(loss, jit=True)

    return Case(
        input_bytes=X.nbytes,
        fit=Contender(run=lambda: FoBaClassifier(max_features=s).fit(X, y), answer=of_model),
        kernel=kernel,
        peers={
            "abess": Contender(run=by_abess, answer=of_model),
            "skscope": Contender(run=by_skscope, answer=answer),
        },
        # The run goes on to twice the size. Each step needs the whole gradient and one Hessian.
        floor_bytes=2 * s * X.nbytes,
        floor_flops=sum(n * k * k for k in range(2 * s + 1)),
    )


def _cox(dtype, *, n, p, s):
    X, risk = synthetic(n, p, s, dtype=dtype)
    rng = np.random.default_rng(1)
    failure, censoring = rng.exponential(np.exp(-2 * risk / risk.std())), rng.exponential(4, n)
    y = np.column_stack([failure < censoring, np.minimum(failure, censoring)])
    latest_first = np.argsort(-y[:, 1])

    def answer(coef):
        z = (X @ np.ravel(coef))[latest_first].astype(float)
        loss = np.mean((np.logaddexp.accumulate(z) - z) * y[latest_first, 0])  # no time is tied
        return Answer(loss=float(loss), support=np.flatnonzero(coef).tolist())

    def kernel():
        data = jax.device_put((X, y.astype(dtype)))
        return Contender(
            run=lambda: foba.fit(*data, loss="cox", max_features=s),
            answer=lambda path: answer(np.asarray(path.params)),
        )

    def by_abess():
        import abess

        return abess.CoxPHSurvivalAnalysis(support_size=[s], thread=0).fit(X, y[:, ::-1])

    return Case(
        input_bytes=X.nbytes,
        fit=Contender(
            run=lambda: FoBaRegressor(loss="cox", max_features=s).fit(X, y),
            answer=lambda model: answer(model.coef_),
        ),
        kernel=kernel,
        peers={"abess": Contender(run=by_abess, answer=lambda model: answer(model.coef_))},
        floor_bytes=2 * s * X.nbytes,
        floor_flops=sum(n * k * k for k in range(2 * s + 1)),
    )


def _multinomial(dtype, *, n, p, s, classes):
    if (n, p) == MFEAT:
        data = load("mfeat")
        X, y = scale(data["X"]).astype(dtype), data["y"]
    else:
        X, y = classes_of(n, p, s, classes, dtype=dtype)

    def answer(coef, intercept):
        coef, intercept = np.asarray(coef), np.reshape(intercept, (1, classes))
        loss = -log_softmax(X @ coef + intercept, axis=1)[np.arange(n), y].mean()
        return Answer(loss=float(loss), support=np.flatnonzero(coef.any(axis=1)).tolist())

    def kernel():
        data, loss = jax.device_put((X, y)), losses.Multinomial(n_classes=classes)
        return Contender(
            run=lambda: foba.fit(*data, loss=loss, max_features=s),
            answer=lambda path: answer(path.params, path.intercept),
        )

    def by_abess():
        import abess

        return abess.MultinomialRegression(support_size=[s], thread=0).fit(X, y)

    return Case(
        input_bytes=X.nbytes,
        fit=Contender(
            run=lambda: FoBaClassifier(max_features=s).fit(X, y),
            answer=lambda model: answer(model.coef_.T, model.intercept_),
        ),
        kernel=kernel,
        peers={"abess": Contender(run=by_abess, answer=lambda m: answer(m.coef_, m.intercept_))},
        floor_bytes=2 * s * X.nbytes,
        floor_flops=sum(n * classes * (2 * p + classes * k * k) for k in range(2 * s + 1)),
    )


def alternate_days(home):
    """Return (X, y) of a home's even days and of its odd days, as lists of sequences."""
    data = load(home)
    days = [data["sequence_id"] == day for day in np.unique(data["sequence_id"])]
    X, y = [data["X_change"][day] * 1.0 for day in days], [data["y"][day] for day in days]
    return (X[::2], y[::2]), (X[1::2], y[1::2])


def _items(sequence):
    return [[str(sensor) for sensor in np.flatnonzero(step)] for step in sequence]


def train_l1_crf(X, y, penalty, file):
    """Fit crfsuite's L1-penalised CRF, with every weight and transition on offer, into a file."""
    import pycrfsuite

    options = {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer = pycrfsuite.Trainer(params={"c1": penalty, "c2": 0, **options}, verbose=False)
    for inputs, labels in zip(X, y, strict=True):
        trainer.append(_items(inputs), [str(label) for label in labels])
    trainer.train(str(file))


def apply_l1_crf(file, X):
    """Return a stored model's (sensor, label) pairs with weight, and its labels for all steps."""
    import pycrfsuite

    tagger = pycrfsuite.Tagger()
    tagger.open(str(file))
    labels = np.concatenate([np.array(tagger.tag(_items(inputs)), int) for inputs in X])
    return list(tagger.info().state_features), labels


def _crf(dtype, *, days, size):
    if days == KASTEREN_DAYS:
        (X, y), (X_test, y_test) = alternate_days("kasteren_a")
    else:
        X, y = sensor_days(days + 4, dtype=dtype)
        X_test, y_test = list(X[days:]), y[days:]
    X, y = [inputs.astype(dtype) for inputs in X[:days]], list(y[:days])
    truth, count, steps = np.concatenate(y_test), int(np.concatenate(y).max()) + 1, sum(map(len, y))

    def answer(labels):
        return Answer(loss=float(np.mean(labels != truth)))

    def kernel():
        inputs = np.zeros((len(X), max(map(len, X)), X[0].shape[1]), dtype)
        labels = np.full(inputs.shape[:2], -1)
        for i, own in enumerate(y):
            inputs[i, : len(own)], labels[i, : len(own)] = X[i], own
        data, loss = jax.device_put((inputs, labels)), losses.ChainCRF(n_labels=count)

        def of_path(path):
            decoded = (losses.viterbi((x @ path.params)[None], path.transitions) for x in X_test)
            return answer(np.concatenate([own[0] for own in decoded]))

        return Contender(run=lambda: foba.fit(*data, loss=loss, max_features=size), answer=of_path)

    def by_crfsuite():
        folder = tempfile.TemporaryDirectory()
        for i, penalty in enumerate(L1_PENALTIES):
            train_l1_crf(X, y, penalty, pathlib.Path(folder.name, str(i)))
        return folder

    def best_of_that_size(folder):
        models = [apply_l1_crf(file, X_test) for file in pathlib.Path(folder.name).iterdir()]
        answers = [answer(labels) for weights, labels in models if len(weights) <= size]
        return min(answers, key=lambda one: one.loss)

    return Case(
        input_bytes=sum(inputs.nbytes for inputs in X),
        fit=Contender(
            run=lambda: FoBaCRF(max_features=size, fit_intercept=False).fit(X, y),
            answer=lambda model: answer(np.concatenate(model.predict(X_test))),
        ),
        kernel=kernel,
        peers={"python-crfsuite": Contender(run=by_crfsuite, answer=best_of_that_size)},
        # One forward-backward pass for each add; a refit in fact needs dozens.
        floor_bytes=2 * size * sum(inputs.nbytes for inputs in X),
        floor_flops=2 * size * steps * count * (6 * count + 4 * X[0].shape[1]),
    )


WORKLOADS = [
    Workload(
        name="foba-logistic",
        shapes=shapes("n p s", (300, 200, 4), (2000, 2000, 20), (20000, 10000, 40)),
        build=_logistic,
    ),
    Workload(
        name="foba-cox",
        shapes=shapes("n p s", (300, 200, 4), (2000, 2000, 20), (20000, 10000, 40)),
        build=_cox,
        grows=False,
    ),
    Workload(
        name="multinomial",
        shapes=shapes("n p s classes", (300, 40, 4, 3), (*MFEAT, 15, 10), (20000, 2000, 15, 10)),
        build=_multinomial,
        grows=False,
    ),
    Workload(
        name="foba-crf",
        shapes=shapes("days size", (1, 3), (KASTEREN_DAYS, 40), (32, 10)),
        build=_crf,
    ),
]
