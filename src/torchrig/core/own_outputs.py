"""Tells the files that torchrig has written from the user's, which no command may replace.

An output is known by how it begins, which has been the same in every release.
"""

import re
from pathlib import Path

from torchrig.core.errors import RigError

# How each of torchrig's HTML pages begins.
PAGE = (
    rb'<!DOCTYPE html>\s*<html lang="en">\s*<head>\s*(<meta [^>]*>\s*){2}'
    rb"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:;"
)
_REPORT_BEGINNINGS = {
    "report.html": PAGE,
    "report.md": rb"# torchrig report\s",
    "summary.csv": rb"experiment,status,device,metric,labels,value,low,high,unit,samples[\s,]",
}
OTHER_RESULTS = "Move it away, or name another folder with `results` in the config."


def require_replaceable(path: Path, beginning: bytes, remedy: str) -> None:
    """Raise unless `path` is free, is empty, or is a file that begins with this pattern."""
    if not path.exists() and not path.is_symlink():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(1024)
        if not start or re.match(rb"\s*" + beginning, start):
            return
    raise refusal(path, remedy)


def require_no_other_report(folder: Path) -> None:
    for name, beginning in _REPORT_BEGINNINGS.items():
        require_replaceable(folder / name, beginning, OTHER_RESULTS)


def refusal(path: Path, remedy: str) -> RigError:
    return RigError(f"{path} exists, and torchrig did not write it, so it is kept. {remedy}")
