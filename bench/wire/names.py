"""The names by which other protocols know the arrays of a state or a reply."""

import numpy as np

from bench.wire.layout import Buffer, Layout, decode_texts

Name = tuple[str, ...]  # the keys that lead to an array


def names_in(layout: Layout, bare: str) -> list[Name]:
    """One for each field. `bare` names an array that is the whole state or reply."""
    paths = (layout.tree.by_name(field.path) for field in layout.fields)
    return [tuple(map(str, path)) or (bare,) for path in paths]


def stacked_arrays(layout: Layout, records: Buffer) -> list[np.ndarray]:
    """Each field's values, with a row for each record. Text is an array of `str` objects."""
    columns = layout.columns(np.frombuffer(records, layout.dtype))
    return [
        np.array(decode_texts(column), object) if field.is_text else column
        for field, column in zip(layout.fields, columns)
    ]


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Servers differ in axes of length 1: Triton, for one, cannot declare a scalar."""
    return tuple(size for size in shape if size != 1)
