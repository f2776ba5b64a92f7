"""Text, tables and numbers as LaTeX that compiles with plain pdflatex."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

from torchrig.core import formatting
from torchrig.core.files import digest
from torchrig.core.record import Row
from torchrig.report.document import Table

# The LaTeX for each character that cannot be written as it is.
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
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
}
_GREEK = {
    sign: unicodedata.name(sign).split()[-1].replace("LAMDA", "LAMBDA").lower()
    for sign in "αβγδεζηθικλμνξπρστυφχψω"
}
# The names of commands that need math mode.
_MATH = {
    **_GREEK,
    **{sign: _GREEK[sign.lower()].capitalize() for sign in "ΓΔΘΛΞΠΣΥΦΨΩ"},
    **{"ε": "varepsilon", "φ": "varphi", "ς": "varsigma"},
    **{"±": "pm", "∓": "mp", "·": "cdot", "÷": "div", "≤": "leq", "≥": "geq", "≠": "neq"},
    **{"≈": "approx", "∼": "sim", "∞": "infty", "√": "surd", "∑": "sum", "∂": "partial"},
    **{"∇": "nabla", "∈": "in", "→": "rightarrow", "←": "leftarrow", "↑": "uparrow"},
    **{"↓": "downarrow", "↔": "leftrightarrow", "ℓ": "ell", "ϵ": "epsilon", "ϕ": "phi"},
    **{"∆": "Delta", "•": "bullet", "⊗": "otimes", "⊕": "oplus", "†": "dagger", "‡": "ddagger"},
}
_SPECIAL |= {sign: rf"\ensuremath{{\{name}}}" for sign, name in _MATH.items()}
_SPECIAL |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))  # alike in both alphabets
_SPECIAL |= {"°": r"\ensuremath{^\circ}", "−": r"\ensuremath{-}", "⁄": "/", "′": r"\ensuremath{'}"}
_SPECIAL |= {"–": r"\textendash{}", "—": r"\textemdash{}", "§": r"\S{}", "©": r"\copyright{}"}
_SPECIAL |= {"‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}", "œ": r"\oe{}", "ı": r"\i{}"}
# LaTeX's accent command for each of Unicode's combining marks.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_NUMBER = re.compile(
    r"(?<![\w.-])(?P<minus>-?)(?P<digits>\d[\d,]*(?:\.\d+)?)(?:e(?P<exponent>-?\d+))?(?!\w)"
)
# The start of numbers.tex, which defines the macros that a paper cites a number with.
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
# The file of one table. `fitted` puts the table in place of the word TABULAR.
_FITTED = r"""% If too wide, it gets smaller type, then two lines to a cell, and is then scaled.
\begingroup
\providecommand{\rigstack}[3][r]{#2 #3}\providecommand{\rigsmall}{}%
\def\rigbody{%
TABULAR}%
\setbox0=\hbox{\rigbody}%
\ifdim\wd0>\linewidth \footnotesize\tabcolsep=3pt \setbox0=\hbox{\rigbody}\fi
\ifdim\wd0>\linewidth \let\rigsmall\scriptsize
  \renewcommand{\rigstack}[3][r]{\begin{tabular}[t]{@{}#1@{}}#2\\[-2pt]#3\end{tabular}}%
  \setbox0=\hbox{\rigbody}\fi
\ifdim\wd0>\linewidth \ifdefined\resizebox\else\let\rigsmall\tiny\tiny\setbox0=\hbox{\rigbody}\fi\fi
\ifdim\wd0>\linewidth \ifdefined\resizebox\setbox0=\hbox{\resizebox{\linewidth}{!}{\rigbody}}\fi\fi
\noindent\box0 \endgroup%
"""


def text(plain: str) -> str:
    """Escapes text for LaTeX.

    A character that its standard fonts lack is shown as its code point.
    """
    one_line = unicodedata.normalize("NFC", " ".join(plain.split()))
    escaped = "".join(map(_escape_character, one_line))
    return re.sub(r"-(?=-)", "-{}", escaped)  # LaTeX would join two hyphens into a dash


def can_typeset(plain: str) -> bool:
    """Whether `text` can show every character, without falling back to a code point."""
    # A code point is written as [U+XXXX], which `plain` itself may happen to contain.
    return text(plain).count("{[}U+") == plain.count("[U+")


def figures(plain: str) -> str:
    """Escapes text that holds numbers, and typesets their minus signs and powers of ten."""

    def typeset(match: re.Match[str]) -> str:
        sign = r"\ensuremath{-}" if match["minus"] else ""
        exponent = match["exponent"]
        power = rf"\ensuremath{{\times 10^{{{exponent}}}}}" if exponent else ""
        return sign + match["digits"] + power

    return _NUMBER.sub(typeset, text(plain))


def tabular(table: Table) -> str:
    """Returns a tabular at its natural width, as table layouts 1 and 2 wrote it."""

    def line(cells: list[str]) -> str:
        labels = map(text, cells[: table.labels])
        numbers = map(figures, cells[table.labels :])
        return _join_cells([*labels, *numbers])

    return _enclose(table, [line(table.columns)], [line(cells) for cells in table.rows]) + "\n"


def fitted(table: Table) -> str:
    """Returns a tabular that shrinks until it fits the line's width."""
    header = _group_header(table) if table.spans else []
    header.append(_join_cells(map(_heading, table.headings)))
    body = []
    for line, cells in enumerate(table.rows):
        body.append(_join_cells(_cell(table, line, column) for column in range(len(cells))))
    return _FITTED.replace("TABULAR", _enclose(table, header, body))


def _enclose(table: Table, header: list[str], body: list[str]) -> str:
    """Puts the lines into a tabular environment, with labels on the left and numbers right."""
    align = "l" * table.labels + "r" * (len(table.columns) - table.labels)
    top = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", *header, r"\midrule"]
    return "\n".join([*top, *body, r"\bottomrule", r"\end{tabular}"])


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _group_header(table: Table) -> list[str]:
    """Returns the line of the groups' names, and the line of the rules under them."""
    cells = []
    rules = ""
    first_column = 1
    for group, count in table.spans:
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{_heading(group, 'c')}}}")
        if group:
            rules += rf"\cmidrule(lr){{{first_column}-{first_column + count - 1}}}"
        first_column += count
    return [_join_cells(cells), rules]


def _heading(plain: str, align: str = "r") -> str:
    """Typesets a header, which may break before its unit if the table is too wide."""
    name, bracket, unit = plain.rpartition(" (")
    if not bracket:
        return text(plain)
    return rf"\rigstack[{align}]{{{text(name)}}}{{{text('(' + unit)}}}"


def _cell(table: Table, line: int, column: int) -> str:
    """Typesets a cell. A number may break before its interval if the table is too wide."""
    cell = table.rows[line][column]
    if column < table.labels:
        return text(cell)

    value, bracket, interval = cell.partition(" [")
    value = figures(value)
    if (line, column) in table.bold:
        value = rf"\textbf{{{value}}}"
    if not bracket:
        return value
    return rf"\rigstack{{{value}}}{{\rigsmall {figures('[' + interval)}}}"


def keys(named: Iterable[tuple[str, Row]]) -> dict[str, Row]:
    """Makes a LaTeX-safe key for each row. Keys that would collide get a short hash as a suffix."""
    named = list(named)
    counts = Counter(_safe_key(name) for name, _ in named)
    rows: dict[str, Row] = {}
    for name, row in named:
        key = _safe_key(name)
        if counts[key] > 1:
            key += f"-{digest(name)[:6]}"
        while key in rows:  # the names themselves are alike: a="1,b=2" beside a=1, b=2
            key += "+"
        rows[key] = row
    return rows


def _safe_key(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./=,+-]", "-", name)


def macros(rows: Mapping[str, Row], *, marks_bare_numbers: bool) -> str:
    """Returns numbers.tex, which defines the three forms in which a paper can cite each row.

    With `marks_bare_numbers`, even the form without a unit is followed by a doubt such as "(busy)".
    """
    lines = []
    for key, row in rows.items():
        with_unit = figures(formatting.quantity(row, interval=False)).replace(" ", r"\,")
        with_interval = figures(formatting.quantity(row, interval=True)).replace(" ", "~")
        rounded_value, _, _ = formatting.rounded(row)
        bare = figures(rounded_value)
        if marks_bare_numbers:
            bare += formatting.doubt_suffix(row).replace(" ", r"\,")
        lines.append(rf"\rig@set{{{key}}}{{{with_unit}}}{{{with_interval}}}{{{bare}}}")
    return _LOOKUP + "\n".join([*lines, r"\makeatother", ""])


def _escape_character(character: str) -> str:
    if character in _SPECIAL:
        return _SPECIAL[character]
    if character.isascii() and character.isprintable():
        return character

    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"

    # Unicode spells a superscript, a ligature or ℃ with plainer characters, as in "<super> 0032".
    decomposition = unicodedata.decomposition(character)
    if decomposition.startswith("<"):
        kind, *codes = decomposition.split()
        inner = "".join(_escape_character(chr(int(code, 16))) for code in codes)
        command = {"<super>": "textsuperscript", "<sub>": "textsubscript"}.get(kind)
        return rf"\{command}{{{inner}}}" if command else inner
    return f"{{[}}U+{ord(character):04X}{{]}}"
