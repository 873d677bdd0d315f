"""All that leans on how scikit-learn works inside, where it offers no public way."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sklearn.metrics
import sklearn.utils.multiclass
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from jaxsel._core.forks import one_thread_at_a_time
from jaxsel.storage.layouts import OUTPUT_SETTING


def adopt_request(request: MetadataRequest, method: str, inner: object, inner_method: str) -> None:
    """Ask for the metadata that an inner object's method asks for, unless already decided."""
    own, wanted = getattr(request, method), get_routing_for_object(inner)
    if isinstance(wanted, MetadataRequest):
        for name, alias in getattr(wanted, inner_method).requests.items():
            if name in own.requests and own.requests[name] is None:
                own.add_request(param=name, alias=alias)


def output_kind(estimator: object) -> str:
    """Return what ``transform`` is to give: "default", or the name of a library of frames."""
    own = getattr(estimator, OUTPUT_SETTING, {})
    return own.get("transform", sklearn.get_config()["transform_output"])


def takes_weights(scorer: Callable[..., float]) -> bool:
    """Tell whether a scorer can be given ``sample_weight``."""
    arguments = inspect.signature(getattr(scorer, "_score_func", scorer)).parameters  # its metric's
    takes_all = any(own.kind is own.VAR_KEYWORD for own in arguments.values())
    return takes_all or "sample_weight" in arguments


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Have scikit-learn's checks give NumPy arrays, one thread at a time. Also a decorator."""
    with one_thread_at_a_time(), sklearn.config_context(array_api_dispatch=False):
        yield


def splits_of(cv: Any, X: object, y: object, groups: object, *, classifier: bool) -> Iterator[Any]:
    """Yield the folds one at a time, where ``check_cv`` would read an endless generator whole."""
    if isinstance(cv, Iterable) and not hasattr(cv, "split"):
        yield from cv
        return
    with plainly():
        splitter = check_cv(cv, y, classifier=classifier)
    # The user's own code may wait for another thread, so it must not keep that from its checks.
    guard = plainly if type(splitter).__module__.startswith("sklearn.") else contextlib.nullcontext
    with guard():
        splits = iter(splitter.split(X, y, groups))
        first = list(itertools.islice(splits, 1))  # y is checked on the way to this
    yield from itertools.chain(first, splits)


check_array = plainly()(sklearn.utils.check_array)
column_or_1d = plainly()(sklearn.utils.column_or_1d)
type_of_target = plainly()(sklearn.utils.multiclass.type_of_target)
accuracy_score = plainly()(sklearn.metrics.accuracy_score)
r2_score = plainly()(sklearn.metrics.r2_score)
