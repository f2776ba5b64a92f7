"""Finds the secrets that a job needs, and takes them out of what it leaves behind."""

import gzip
import os
from pathlib import Path

from torchrig.core import secret_values
from torchrig.core.files import digest, readable_gzip_content, write_atomic
from torchrig.core.record import COMMIT_FOLDER
from torchrig.core.secret_values import Secrets
from torchrig.study.config.jobs import Job, Study
from torchrig.study.inputs import digests, secret_files

_LARGEST_SEARCHED_BYTES = 2**28  # a larger artifact is a tensor, not something that was printed


def needed_by(study: Study, job: Job) -> dict[str, str]:
    """Return the secrets that the job needs, or raise with the names of the missing ones."""
    settings = study.settings
    config_values = [job.params, job.named.models]
    if settings.runtime != "host":
        config_values.append(settings.container.run_args)  # type: ignore[arg-type]
    return Secrets(settings.secrets).require(config_values)


def fingerprints(study: Study, job: Job, salt: str) -> dict[str, str]:
    """Return a salted digest of each of the job's secrets.

    A value that was taken for a secret may really be a setting. So a change to any secret must make
    the result stale.
    """
    available = os.environ | study.settings.secrets
    names = secret_values.names_in([job.params, job.named.models])
    return {
        name: digests.salted(digest(available[name]), salt) for name in names if name in available
    }


def redact_artifacts(folder: Path, secrets: Secrets, *, ran_users_code: bool) -> None:
    """Remove the known secrets from the files in an attempt's folder.

    If the user's code ran, the logs and the files copied from a git commit may hold further
    secrets. These are first added to `secrets`.
    """
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    files = [path for path in files if ".work" not in path.relative_to(folder).parts]
    if ran_users_code:
        for file in files:
            if _is_log(file) or COMMIT_FOLDER in file.relative_to(folder).parts:
                for value, name in secret_files.secrets_in(file).items():
                    secrets.learn(name, value)

    # The logs go first, since a secret that is found there is then known for the others.
    for file in filter(_is_log, files):
        log = file.read_bytes()
        _rewrite(file, log, secrets.redacted_log(log))
    for file in files:
        if _is_log(file):
            continue
        if secrets.knows_any and file.stat().st_size <= _LARGEST_SEARCHED_BYTES:
            _mask(file, secrets)


def _is_log(file: Path) -> bool:
    return file.match("log.txt") or file.match("command-*/output*.txt")


def _mask(file: Path, secrets: Secrets) -> None:
    """Hide the known secrets in a file, which may be gzipped."""
    if file.suffix != ".gz":
        data = file.read_bytes()
        _rewrite(file, data, secrets.masked(data))
        return
    plain = readable_gzip_content(file)
    masked = secrets.masked(plain)
    if masked != plain:
        write_atomic(file, gzip.compress(masked))


def _rewrite(file: Path, old: bytes, new: bytes) -> None:
    if new != old:
        write_atomic(file, new)
