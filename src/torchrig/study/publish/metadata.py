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
from torchrig.report.results.records import Results, distinct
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
    return str(
        max((found["started"][:10] for found in results.records.values()), default="1980-01-01")
    )


def citation_files(
    about: Citation, results: Results, day: str, manifest: dict[str, Any]
) -> dict[str, str]:
    people = [[part.strip() for part in name.split(",", 1)] for name in about.authors]
    cff = {
        "cff-version": "1.2.0",
        "message": "If you use these results, please cite them as below.",
        "type": "dataset",
        "title": about.title,
        "authors": [
            {"family-names": p[0], "given-names": p[1]} if len(p) > 1 else {"name": p[0]}
            for p in people or [["Anonymous"]]
        ],
        "date-released": day,
        "license": about.license,
        "abstract": _description(results),
    }
    zenodo = {
        "title": about.title,
        "upload_type": "dataset",
        "publication_date": day,
        "creators": [{"name": name} for name in about.authors or ["Anonymous"]],
        "description": pages.environment(None)
        .from_string("{{ text }}")
        .render(text=_description(results)),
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
            description=_description(results),
            facts=setup.table(results).rows,
            judged=claims.judge_all(results),
            needs=list(not_held.needs(manifest)),
        ),
    }


def crate(about: Citation, results: Results, day: str, sizes: Mapping[str, int]) -> str:
    """Write the RO-Crate 1.1 metadata. `sizes` has each file's size in bytes."""
    licence = f"https://spdx.org/licenses/{quote(about.license)}"
    people = [
        {"@id": f"#author-{i + 1}", "@type": "Person", "name": n}
        for i, n in enumerate(about.authors)
    ]
    graph: list[dict[str, Any]] = [
        {
            "@id": CRATE,
            "@type": "CreativeWork",
            "conformsTo": {"@id": "https://w3id.org/ro/crate/1.1"},
            "about": {"@id": "./"},
        },
        {
            "@id": "./",
            "@type": "Dataset",
            "name": about.title,
            "description": _description(results),
            "datePublished": day,
            "license": {"@id": licence},
            **({"author": [{"@id": person["@id"]} for person in people]} if people else {}),
            "hasPart": [{"@id": quote(name)} for name in sizes],
            "mentions": [{"@id": f"#run-{quote(key, safe='')}"} for key in results.records],
        },
        {"@id": licence, "@type": "CreativeWork", "name": about.license},
        {
            "@id": "#torchrig",
            "@type": "SoftwareApplication",
            "name": "torchrig",
            "version": __version__,
        },
        *people,
    ]
    graph += [
        {
            "@id": f"#run-{quote(key, safe='')}",
            "@type": "CreateAction",
            "name": key,
            "startTime": found.get("started", day),
            "instrument": {"@id": "#torchrig"},
            "object": {"@id": "study/config/config.yaml"},
            "result": {"@id": quote(f"results/{key}/record.json")},
        }
        for key, found in results.records.items()
    ]
    for name, size in sizes.items():
        kind, packing = _TYPES.guess_type(name)
        encoding = "application/gzip" if packing else kind or "application/octet-stream"
        graph.append(
            {
                "@id": quote(name),
                "@type": "File",
                "name": name,
                "contentSize": str(size),
                "encodingFormat": encoding,
            }
        )
    return (
        json.dumps({"@context": "https://w3id.org/ro/crate/1.1/context", "@graph": graph}, indent=1)
        + "\n"
    )


def _description(results: Results) -> str:
    names = ", ".join(distinct(results.entries())) or "profiler traces"
    return " ".join(
        [
            f"Records, raw samples, report and code of a torchrig study: {names}.",
            *setup.sentences(results),
        ]
    )
