"""An archive's README, and its descriptions for Zenodo, citation managers and RO-Crate."""

import json
import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import yaml

from torchrig import __version__
from torchrig.report import claims
from torchrig.report.render import pages
from torchrig.report.results.records import Results
from torchrig.report.tables import setup
from torchrig.study.publish import not_held

CRATE = "ro-crate-metadata.json"
_TYPES = mimetypes.MimeTypes()  # Python's own table, which no file of this machine changes


@dataclass(frozen=True)
class Citation:
    title: str
    authors: list[str]
    license: str


def day_of(results: Results) -> str:
    """Return the day on which the last job started, which is the archive's date."""
    days: list[str] = [record["started"][:10] for record in results.records.values()]
    return max(days, default="1980-01-01")


def citation_files(
    about: Citation, results: Results, day: str, manifest: dict[str, Any]
) -> dict[str, str]:
    """Return the text of CITATION.cff, .zenodo.json and README.md, by their names."""
    description = _description(results)
    authors = about.authors or ["Anonymous"]
    cff = {
        "cff-version": "1.2.0",
        "message": "If you use these results, please cite them as below.",
        "type": "dataset",
        "title": about.title,
        "authors": [_cff_author(name) for name in authors],
        "date-released": day,
        "license": about.license,
        "abstract": description,
    }
    as_html = pages.environment(None).from_string("{{ text }}")
    zenodo = {
        "title": about.title,
        "upload_type": "dataset",
        "publication_date": day,
        "creators": [{"name": name} for name in authors],
        "description": as_html.render(text=description),
        "access_right": "open",
        "license": about.license.lower(),
        "keywords": ["PyTorch", "benchmark", "torchrig"],
    }
    readme = pages.environment(pages.markdown_text).get_template("archive.md.j2")
    return {
        "CITATION.cff": yaml.safe_dump(cff, sort_keys=False, allow_unicode=True),
        ".zenodo.json": json.dumps(zenodo, indent=1) + "\n",
        "README.md": readme.render(
            about=about,
            description=description,
            facts=setup.table(results).rows,
            judged=claims.judge_all(results),
            needs=list(not_held.needs(manifest)),
        ),
    }


def _cff_author(name: str) -> dict[str, str]:
    family, comma, given = name.partition(",")
    if comma:
        return {"family-names": family.strip(), "given-names": given.strip()}
    return {"name": name.strip()}


def crate(about: Citation, results: Results, day: str, sizes: Mapping[str, int]) -> str:
    """Return the text of the RO-Crate 1.1 metadata. `sizes` has each file's size in bytes."""
    licence_url = f"https://spdx.org/licenses/{quote(about.license)}"
    people = [
        {"@id": f"#author-{number}", "@type": "Person", "name": name}
        for number, name in enumerate(about.authors, start=1)
    ]
    runs = [_run_entity(key, job.get("started", day)) for key, job in results.records.items()]
    files = [_file_entity(name, size) for name, size in sizes.items()]

    dataset: dict[str, Any] = {
        "@id": "./",
        "@type": "Dataset",
        "name": about.title,
        "description": _description(results),
        "datePublished": day,
        "license": {"@id": licence_url},
    }
    if people:
        dataset["author"] = _references(people)
    dataset["hasPart"] = _references(files)
    dataset["mentions"] = _references(runs)

    descriptor = {
        "@id": CRATE,
        "@type": "CreativeWork",
        "conformsTo": {"@id": "https://w3id.org/ro/crate/1.1"},
        "about": {"@id": "./"},
    }
    licence = {"@id": licence_url, "@type": "CreativeWork", "name": about.license}
    software = {
        "@id": "#torchrig",
        "@type": "SoftwareApplication",
        "name": "torchrig",
        "version": __version__,
    }
    graph = [descriptor, dataset, licence, software, *people, *runs, *files]
    document = {"@context": "https://w3id.org/ro/crate/1.1/context", "@graph": graph}
    return json.dumps(document, indent=1) + "\n"


def _references(entities: list[dict[str, Any]]) -> list[dict[str, str]]:
    return [{"@id": entity["@id"]} for entity in entities]


def _run_entity(key: str, started: str) -> dict[str, Any]:
    return {
        "@id": f"#run-{quote(key, safe='')}",
        "@type": "CreateAction",
        "name": key,
        "startTime": started,
        "instrument": {"@id": "#torchrig"},
        "object": {"@id": "study/config/config.yaml"},
        "result": {"@id": quote(f"results/{key}/record.json")},
    }


def _file_entity(name: str, size: int) -> dict[str, Any]:
    media_type, compression = _TYPES.guess_type(name)
    if compression:
        media_type = "application/gzip"
    return {
        "@id": quote(name),
        "@type": "File",
        "name": name,
        "contentSize": str(size),
        "encodingFormat": media_type or "application/octet-stream",
    }


def _description(results: Results) -> str:
    names = ", ".join(results.entries()) or "profiler traces"
    opening = f"Records, raw samples, report and code of a torchrig study: {names}."
    return " ".join([opening, *setup.sentences(results)])
