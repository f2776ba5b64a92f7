"""The author's own figures and tables, which come first in the report and the paper.

This file also checks the config's `names`, which map words in the results to their printed names.
"""

from collections.abc import Callable
from difflib import get_close_matches

from torchrig.core.errors import counted
from torchrig.report import headers, style
from torchrig.report.authored import own_figures, own_tables
from torchrig.report.authored.selection import NoResultError, RowSelector, Spec, SpecError
from torchrig.report.document import Item, Section
from torchrig.report.figures import figure_labels
from torchrig.report.render import latex
from torchrig.report.results.records import Results, distinct

_MAKERS: dict[str, Callable[[str, RowSelector], Item]] = {
    "figures": own_figures.figure,
    "tables": own_tables.table,
}


def section(
    results: Results,
    kinds: tuple[str, ...] = ("figures", "tables"),
    spelling: headers.Headers = headers.CURRENT,
) -> Section:
    """Builds the author's figures and tables. Mistakes in the config become its `problems`."""
    authored = Section("figures and tables")
    for kind in kinds:
        for name, spec in results.presentation.get(kind, {}).items():
            with authored.surviving(f"{kind}.{name}"):
                try:
                    selector = RowSelector(spec, results, spelling)
                    authored.items.append(_MAKERS[kind](name, selector))
                except SpecError as mistake:
                    authored.problems.append(f"{kind}.{name}: {mistake}")
                except NoResultError as cause:
                    authored.not_drawn.append(f"Could not draw {kind}.{name}: {cause}.")
    return authored


def missing_glyph_warnings(results: Results) -> list[str]:
    """Warns of characters that the figures' font or plain LaTeX cannot show."""
    texts = [text for text in _printed_texts(results) if not text.isascii()]
    unprintable = {
        "Figures": [text for text in texts if figure_labels.not_in_font([text])],
        "LaTeX files": [text for text in texts if not latex.can_typeset(text)],
    }
    return [
        f"{output} lack letters of {counted(len(failed), 'text')}, such as {failed[0]!r}, and show"
        " their code points. Give a label another printed name under `names`."
        for output, failed in unprintable.items()
        if failed
    ]


def _printed_texts(results: Results) -> list[str]:
    """Returns the author's names and captions, and the rows' words that keep their own names."""
    names = results.presentation.get("names", {})
    specs = _specs_by_key(results).values()
    texts = list(names.values())
    texts += [spec["caption"] or "" for spec in specs]
    for spec in specs:
        texts += spec["names"].values()
    for _, _, row in results.rows():
        words = [row["metric"], row["unit"], *row["labels"], *row["labels"].values()]
        texts += [word for word in words if isinstance(word, str) and word not in names]
    return distinct(texts)


def unused_name_warnings(results: Results, sections: list[Section]) -> list[str]:
    """Warns of each key of `names` that matches nothing in the results or in their plots."""
    names_by_key = {"names": results.presentation.get("names", {})}
    for key, spec in _specs_by_key(results).items():
        names_by_key[f"{key}.names"] = spec["names"]

    renamable = _renamable_words(results, sections)
    warnings = []
    for key, names in names_by_key.items():
        for word in names:
            if word in renamable:
                continue
            warning = f"{key}: {word!r} matches no label, value or metric of these results."
            close_words = get_close_matches(word, sorted(renamable), n=1)
            if close_words:
                warning += f" Did you mean {close_words[0]!r}?"
            warnings.append(warning)
    return warnings


def _renamable_words(results: Results, sections: list[Section]) -> set[str]:
    """Returns every word that would be printed differently if `names` had it as a key."""
    texts = {"experiment", *results.entries()}
    for _, _, row in results.rows():
        texts.update([row["metric"], headers.title(row["metric"]), *row["labels"]])
        texts.update(map(str, row["labels"].values()))
    for section in sections:
        for plot in section.plots:
            texts.add(plot.title)
            if plot.styles:
                texts.update(plot.styles.series, plot.styles.texts)
    return {word for text in texts for word in style.renamable(text)}


def _specs_by_key(results: Results) -> dict[str, Spec]:
    """Returns every figure's and table's specification by its config key, as in `figures.speed`."""
    specs = {}
    for kind in _MAKERS:
        for name, spec in results.presentation.get(kind, {}).items():
            specs[f"{kind}.{name}"] = spec
    return specs
