"""The author's own figures and tables, which come first in the report and the paper."""

from difflib import get_close_matches

from torchrig.core.errors import counted
from torchrig.report import headers, style
from torchrig.report.authored import own_figures, own_tables
from torchrig.report.authored.selection import NoResultError, RowSelector, SpecError
from torchrig.report.document import Section
from torchrig.report.figures import figure_labels
from torchrig.report.render import latex
from torchrig.report.results.records import Results, distinct

_MAKERS = {"figures": own_figures.figure, "tables": own_tables.table}


def section(
    results: Results,
    kinds: tuple[str, ...] = ("figures", "tables"),
    spelling: headers.Headers = headers.CURRENT,
) -> Section:
    """Builds the author's figures and tables. Mistakes in the config become its `problems`."""
    own = Section("figures and tables")
    for kind in kinds:
        for name, spec in results.presentation.get(kind, {}).items():
            with own.surviving(f"{kind}.{name}"):
                try:
                    own.items.append(_MAKERS[kind](name, RowSelector(spec, results, spelling)))  # type: ignore[arg-type]
                except SpecError as mistake:
                    own.problems.append(f"{kind}.{name}: {mistake}")
                except NoResultError as cause:
                    own.not_drawn.append(f"Could not draw {kind}.{name}: {cause}.")
    return own


def missing_glyph_warnings(results: Results) -> list[str]:
    """Warns of characters that the figures' font or plain LaTeX cannot show."""
    names = results.presentation.get("names", {})
    specs = [spec for kind in _MAKERS for spec in results.presentation.get(kind, {}).values()]
    texts = [*names.values(), *(spec["caption"] or "" for spec in specs)]
    texts += [text for spec in specs for text in spec["names"].values()]
    for _, _, row in results.rows():
        words = [row["metric"], row["unit"], *row["labels"], *row["labels"].values()]
        texts += [word for word in words if isinstance(word, str) and word not in names]
    texts = [text for text in distinct(texts) if not text.isascii()]
    places = {
        "Figures": [text for text in texts if figure_labels.not_in_font([text])],
        "LaTeX files": [text for text in texts if not latex.can_typeset(text)],
    }
    return [
        f"{place} lack letters of {counted(len(lost), 'text')}, such as {lost[0]!r}, and show their"
        " code points. Give a label another printed name under `names`."
        for place, lost in places.items()
        if lost
    ]


def unused_name_warnings(results: Results, sections: list[Section]) -> list[str]:
    """Warns of each key of `names` that matches nothing in the results or in their plots."""
    texts = {"experiment", *results.entries()}
    for _, _, row in results.rows():
        texts.update([row["metric"], headers.title(row["metric"]), *row["labels"]])
        texts.update(map(str, row["labels"].values()))
    for plot in (plot for each in sections for plot in each.plots):
        texts.add(plot.title)
        if plot.styles:
            texts.update(plot.styles.series, plot.styles.texts)
    known = {key for text in texts for key in style.renamable(text)}
    given = {"names": results.presentation.get("names", {})}
    for kind in _MAKERS:
        specs = results.presentation.get(kind, {})
        given |= {f"{kind}.{name}.names": spec["names"] for name, spec in specs.items()}
    return [
        f"{place}: {key!r} matches no label, value or metric of these results."
        + "".join(f" Did you mean {close!r}?" for close in get_close_matches(key, sorted(known), 1))
        for place, names in given.items()
        for key in names
        if key not in known
    ]
