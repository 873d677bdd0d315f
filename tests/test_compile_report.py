"""The parts of the H100 report that need no GPU compiler."""

import jax
import numpy as np
import pytest
from jax import lax

from benchmarks.datasets import synthetic
from benchmarks.hlo import host_waits, instructions
from benchmarks.turns import named_sites, observe
from jaxsel import device_settings, foba
from jaxsel._core.branching import repeat_while
from jaxsel._core.compiling import compiled


def texts_of(run):
    with named_sites():
        return [
            p.make().lower(*p.args, **p.kwargs).compile().as_text() for p in run.programs.values()
        ]


def test_open_loops_and_branches_count_as_waits_but_scans_do_not():
    def program(x):
        def step(x, _):
            return lax.while_loop(lambda x: x.sum() < 100, lambda x: x @ x, x / 2), None

        x = lax.scan(step, x, length=5)[0]
        return lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: lax.sort(x))

    text = jax.jit(program).lower(np.ones((40, 40))).compile().as_text()
    assert host_waits(text, lambda site, part: 3) == 5 * (3 + 1) + 1


@pytest.mark.slow
def test_the_turns_of_an_open_loop_are_those_of_a_real_run():
    @compiled()
    def halve(x):
        return repeat_while(lambda x: x.max() > 1, lambda x: x / 2, x)

    run = observe(lambda: [halve(np.full(3, top)) for top in (2.0**7, 2.0**11)])
    (program,), (text,) = run.programs.values(), texts_of(run)
    assert program.calls * host_waits(text, run.share) == (7 + 1) + (11 + 1)


@pytest.mark.exhaustive
def test_a_logistic_step_on_an_accelerator_has_no_branch_and_two_open_loops():
    X, y = synthetic(60, 40, 3, logistic=True)
    with device_settings(like="accelerator"):
        run = observe(lambda: foba.fit(X, y, loss="logistic", max_features=10))
        (text,) = (text for text in texts_of(run) if "jit__run_whole" in text[:100])
    found = [each for each in instructions(text) if each.depth]
    assert not any(each.kind == "conditional" for each in found)
    assert sum(each.kind == "while" and each.known_turns is None for each in found) == 2
