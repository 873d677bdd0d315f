"""The samples from which a fit on chunks takes its bins and its order."""

import numpy as np
import scipy.sparse

from jaxsel._data.chunks import first_rows, reservoir_sample


def test_the_reservoir_holds_the_rows_with_the_lowest_draws_however_they_are_chunked():
    rows = np.arange(1000)
    expected = np.sort(np.argsort(np.random.default_rng(0).random(1000))[:50])
    for n_chunks in (1, 37):
        parts = np.array_split(rows, n_chunks)
        X, y = reservoir_sample(((scipy.sparse.csr_array(p[:, None]), p) for p in parts), 50)
        assert X.toarray()[:, 0].tolist() == y.tolist() == expected.tolist()


def test_the_first_rows_survive_a_generator_that_reuses_its_buffer():
    def blocks():
        buffer = np.empty(4, int)
        for start in range(0, 20, 4):
            buffer[:] = np.arange(start, start + 4)
            yield (buffer,)

    (sample,), stream = first_rows(blocks(), 10)
    assert sample.tolist() == list(range(10))
    assert [row for (block,) in stream for row in block.tolist()] == list(range(20))
