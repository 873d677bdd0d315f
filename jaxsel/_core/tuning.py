"""Every choice that depends on the kind of device. None of them changes an answer."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class BlockSizes:
    """How much work to take at a time."""

    tile_elements: int  # of X, shifted and multiplied in one go
    squared_tile_elements: int  # the same while taking sums of squares
    gram_tile_elements: int  # the same while forming the whole Gram matrix
    fetch_columns: int  # Gram columns that a pass over X yields almost for free
    shortlist_columns: int  # columns on which the next picks are drafted
    lane_elements: int  # of working memory, over the lanes of a vmap that run together
    chunk_steps: int  # steps between checks for the end of a run
    retry_steps: int  # steps between checks for a Gram column that was not fetched


# A CPU wants tiles that stay in its cache. An accelerator wants few large launches and few
# predicates sent to the host; its sizes are reasoned from that, not measured.
_CPU = BlockSizes(2**19, 2**17, 2**21, 32, 256, 2**19, 32, 2)
_ACCELERATOR = BlockSizes(2**26, 2**26, 2**26, 64, 512, 2**26, 64, 16)


def default_device() -> jax.Device:  # type: ignore[name-defined]
    """Return the device on which uncommitted arrays are placed."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def block_sizes() -> BlockSizes:
    """Return the block sizes for the default device."""
    return _CPU if default_device().platform == "cpu" else _ACCELERATOR
