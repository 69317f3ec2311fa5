"""An embedding's arithmetic. Calls release the GIL, and no array may change while one runs.

Bag `b` has the rows at `places[offsets[b] : offsets[b + 1]]`, of which -1 stands for none.
"""

from paramd._arrays import Floats, Ids

def deduplicate(ids: Ids, padding: int | None) -> tuple[Ids, Ids]:
    """The distinct ids but `padding` in ascending order, and each given one's place among them."""

def pool(
    places: Ids, offsets: Ids, weights: Floats | None, is_mean: bool, rows: Floats, pooled: Floats
) -> None: ...
def scatter(
    places: Ids,
    offsets: Ids,
    weights: Floats | None,
    is_mean: bool,
    gradient: Floats,
    row_gradients: Floats,
) -> None:
    """Adds to `row_gradients`."""

def add_weight_gradients(
    places: Ids, offsets: Ids, rows: Floats, gradient: Floats, weight_gradients: Floats
) -> None: ...
