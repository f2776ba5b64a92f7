"""Text, tables and numbers as LaTeX that compiles with plain pdflatex."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

from torchrig.files import digest
from torchrig.record import Row
from torchrig.report import numbers
from torchrig.report.document import Table

_SPECIAL = {
    **{sign: f"\\{sign}" for sign in "_%&#${}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ these would start its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "µ": r"\ensuremath{\mu}",
    "×": r"\ensuremath{\times}",
    "…": r"\dots{}",
    **dict(
        zip(
            "ßøØæÆłŁ",
            (r"\ss{}", r"\o{}", r"\O{}", r"\ae{}", r"\AE{}", r"\l{}", r"\L{}"),
            strict=True,
        )
    ),
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_NUMBER = re.compile(r"(?<![\w.-])(-?)(\d[\d,]*(?:\.\d+)?)(?:e(-?\d+))?(?!\w)")
_LOOKUP = r"""% \rig{KEY}: a number with its unit. \rigci{KEY}: the same with its 95% interval.
% \rigvalue{KEY}: the bare number, in the record's own unit. An unknown KEY stops the build.
\makeatletter
\providecommand{\rig@get}[2]{\@ifundefined{rig@#1@\detokenize{#2}}%
  {\PackageError{torchrig}{No number is called \detokenize{#2}}{See numbers.tex.}}%
  {\@nameuse{rig@#1@\detokenize{#2}}}}
\providecommand{\rig@set}[4]{\@namedef{rig@q@\detokenize{#1}}{#2}%
  \@namedef{rig@i@\detokenize{#1}}{#3}\@namedef{rig@v@\detokenize{#1}}{#4}}
\providecommand{\rig}[1]{\rig@get{q}{#1}}
\providecommand{\rigci}[1]{\rig@get{i}{#1}}
\providecommand{\rigvalue}[1]{\rig@get{v}{#1}}
"""


def text(plain: str) -> str:
    """A character that LaTeX's own fonts lack is shown by its code point."""
    escaped = "".join(map(_character, unicodedata.normalize("NFC", " ".join(plain.split()))))
    return re.sub(r"-(?=-)", "-{}", escaped)


def figures(plain: str) -> str:
    """`text`, with true minus signs and powers of ten."""

    def typeset(match: re.Match[str]) -> str:
        power = rf"\ensuremath{{\times 10^{{{match[3]}}}}}" if match[3] else ""
        sign = r"\ensuremath{-}" if match[1] else ""
        return sign + match[2] + power

    return _NUMBER.sub(typeset, text(plain))


def tabular(table: Table) -> str:
    def line(cells: list[str]) -> str:
        shown = [text(cell) if i < table.labels else figures(cell) for i, cell in enumerate(cells)]
        return " & ".join(shown) + r" \\"

    align = "l" * table.labels + "r" * (len(table.columns) - table.labels)
    top = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", line(table.columns), r"\midrule"]
    return "\n".join([*top, *map(line, table.rows), r"\bottomrule", r"\end{tabular}", ""])


def keys(named: Iterable[tuple[str, Row]]) -> dict[str, Row]:
    """Names in safe characters. Two that would then be alike each get a piece of a hash."""
    safe = [(re.sub(r"[^A-Za-z0-9_./=,+-]", "-", name), name, row) for name, row in named]
    counts = Counter(key for key, _, _ in safe)
    rows: dict[str, Row] = {}
    for key, name, row in safe:
        unique = f"{key}-{digest(name)[:6]}" if counts[key] > 1 else key
        while unique in rows:  # the names themselves are alike: a="1,b=2" beside a=1, b=2
            unique += "+"
        rows[unique] = row
    return rows


def macros(rows: Mapping[str, Row]) -> str:
    lines = []
    for key, row in rows.items():
        short, long = (figures(numbers.quantity(row, interval=i)) for i in (False, True))
        parts = [
            key,
            short.replace(" ", r"\,"),
            long.replace(" ", "~"),
            figures(numbers.rounded(row)[0]),
        ]
        lines.append(r"\rig@set" + "".join(f"{{{part}}}" for part in parts))
    return _LOOKUP + "\n".join([*lines, r"\makeatother", ""])


def _character(sign: str) -> str:
    if sign in _SPECIAL or (sign.isascii() and sign.isprintable()):
        return _SPECIAL.get(sign, sign)
    base, *marks = list(unicodedata.normalize("NFD", sign))
    if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(sign):04X}{{]}}"
