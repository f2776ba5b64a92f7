"""Finds the view of each built-in experiment: the sentences, plots and tables made from its rows.

The view of experiments/NAME.py is the function `view(part)` in some feature's views/NAME.py. That
file may also have:

IDENTIFIED_BY   checks, metrics or tables that only its experiment records, which identify a copy
HIDDEN_TABLES   tables that only feed the view, and are not printed
sweep_view      a function that draws all the records of a sweep, in place of the generic plots
"""

from collections.abc import Callable, Iterator

from torchrig.core.locations import import_from_features
from torchrig.core.record import OUTCOMES, Record
from torchrig.report.document import Item
from torchrig.report.results.parts import RecordPart

View = Callable[[RecordPart], Iterator[Item]]

_MODULES = {
    module.__name__.rpartition(".")[2]: module
    for module in import_from_features("views/*.py")
    if hasattr(module, "view")
}
VIEWS: dict[str, View] = {name: module.view for name, module in sorted(_MODULES.items())}


def name_for(record: Record) -> str | None:
    """Name the view that draws a record, or return None if none fits.

    A built-in experiment has the view of its own name. A user's copy of one gets the view whose
    IDENTIFIED_BY it matches best. Any other job that ran parallel strategies gets "parallel".
    """
    if record.get("uses") in VIEWS:
        return str(record["uses"])
    recorded = {row["metric"] for row in record["rows"]}
    recorded |= {check["name"] for check in record["checks"]}
    recorded |= record["tables"].keys()

    def count_matches(view: str) -> int:
        return len(recorded.intersection(getattr(_MODULES[view], "IDENTIFIED_BY", ())))

    likeliest = max(VIEWS, key=count_matches)
    if count_matches(likeliest):
        return likeliest
    return "parallel" if OUTCOMES in recorded else None


def hidden_tables(name: str | None) -> tuple[str, ...]:
    return getattr(_MODULES.get(name or ""), "HIDDEN_TABLES", ())


def draw_sweep(name: str | None, records: list[Record]) -> list[Item]:
    """Draw the records of a sweep together, or nothing if the view has no `sweep_view`."""
    module = _MODULES.get(name or "")
    return list(module.sweep_view(records)) if module and hasattr(module, "sweep_view") else []
