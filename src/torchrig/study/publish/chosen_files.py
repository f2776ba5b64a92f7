"""Chooses which of the user's files an archive holds, and which it only lists."""

from collections.abc import Iterable
from pathlib import Path

from torchrig.core import file_kinds, locations
from torchrig.core.errors import RigError, listed
from torchrig.core.files import digest, file_digest
from torchrig.core.record import Record
from torchrig.study.config.jobs import Study
from torchrig.study.inputs import digests, read_files, secret_files
from torchrig.study.publish import not_held
from torchrig.study.publish.not_held import DATA, OUTSIDE, WITHHELD, NotHeld


class ChosenFiles:
    """Sorts the user's files into code, data, and those that are only listed.

    A file is *held* if the archive has a copy, and *listed* if it has only its name and digest.

    - The *declared* files, which are the jobs' named data and `archive.files`, are held.
    - The code that the config names is held.
    - Of the other files that jobs used, only the study's own code and settings are held, since
      anything else may be private.

    A file with a secret is *withheld*: it is listed with a salted digest. In a declared file, a
    secret is an error instead.
    """

    def __init__(self, study: Study, records: list[Record], snakefiles: Iterable[Path]) -> None:
        self._study = study
        self._salt = digest([record.get("attempt") for record in records])[:16]
        self.code: set[Path] = set()  # this includes files of settings
        self.data: set[Path] = set()
        self.salted: dict[str, str] = {}  # each withheld file's salted digest, by its plain one
        self.notes: list[str] = []  # for the terminal
        self._not_held: dict[str, NotHeld] = {}

        data_names = [name for job in study.jobs for name in job.named.data]
        self.declared = set(map(self._resolved, data_names + study.settings.archive.files))
        for path in sorted(self.declared):
            self._hold_declared(path)

        code_names = [name for job in study.jobs for name in job.named.code]
        code_names += [job.uses for job in study.jobs if job.uses.endswith(".py")]
        for path in sorted({*map(self._resolved, code_names), *snakefiles}):
            self._hold_code(path)

        self._consider_used_files(records)

    def _consider_used_files(self, records: list[Record]) -> None:
        """Hold or list each file and folder that the jobs imported or read."""
        imported: dict[str, str] = {}
        read: dict[str, str] = {}
        for record in records:
            imported |= record["sources"]
            read |= record.get("reads", {})

        for name, fingerprint in sorted((read | imported).items()):
            self._consider_file(name, fingerprint, is_imported=name in imported)
        for record in records:
            for folder in not_held.folders_read(record):
                self._consider_folder(folder)

        held = [name for name in sorted(read) if self._unresolved(name) in self.code]
        settings = [name for name in held if Path(name).suffix not in file_kinds.CODE]
        if settings:
            self.notes.append(f"Archived as settings: {listed(settings, 20)}.")

    @property
    def not_held(self) -> list[NotHeld]:
        return [entry for _, entry in sorted(self._not_held.items())]

    def _hold_declared(self, path: Path) -> None:
        _require(path)
        files = digests.files_below(path).values() if path.is_dir() else [path]
        for file in files:
            secrets = secret_files.secrets_in(file)
            if secrets:
                raise RigError(
                    f"Nothing was archived: {self._name(file)} is declared, and holds a secret "
                    f"({secret_files.where(file, secrets)}). Take it out, or do not declare the "
                    f"file. If it is no secret, end its line with `# {secret_files.EXEMPTION}`."
                )
            self.data.add(file)

    def _hold_code(self, path: Path) -> None:
        """Hold a file of code or settings, or withhold it if it has a secret."""
        if path in self.code or path in self.data:
            return
        _require(path)
        secrets = secret_files.secrets_in(path)
        if secrets:
            self._withhold(path, secrets)
        else:
            self.code.add(path)

    def _consider_file(self, name: str, fingerprint: str, *, is_imported: bool) -> None:
        """Hold or list one file that a job used. `fingerprint` is the one in the job's record."""
        path = self._unresolved(name)  # a file keeps the name that it was found under
        if path in self.code or path in self.data:
            return

        is_in_study = path.is_relative_to(self._study.root)
        if is_in_study and (is_imported or self._is_code_or_settings(path)):
            self._hold_code(path)
        elif path.resolve() in self.data or path.resolve() in self.code:
            self.data.add(path)  # a link to a file that is held
        elif fingerprint.startswith(digests.SALTED):
            self._list({"name": name, "reason": WITHHELD, "digest": fingerprint})
        else:
            self._list_file(name, path, fingerprint, reason=DATA if is_in_study else OUTSIDE)

    def _list_file(self, name: str, path: Path, fingerprint: str, reason: str) -> None:
        """List a file by its content's digest, or as withheld if it holds a secret."""
        secrets = secret_files.secrets_in(path) if _is_small(path) else {}
        if secrets:
            self._withhold(path, secrets)
            return
        if fingerprint.startswith(read_files.BY_SIZE_AND_TIME) and path.is_file():
            fingerprint = digests.cached_digest(path, self._study.root)
        self._list({"name": name, "reason": reason, "digest": fingerprint})

    def _consider_folder(self, read: read_files.ReadFolder) -> None:
        """List a folder of data as one entry, unless it is declared and so is held."""
        folder = self._unresolved(read["folder"])
        ending = read["ending"]
        if self._is_declared(folder.resolve()):
            if not self._is_declared(folder):  # it is reached by a link
                self.data.update(Path(file.path) for file in read_files.files_in(folder, ending))
            return

        fingerprint = read["digest"]
        if folder.is_dir():
            fingerprint = not_held.digest_of_folder(folder, ending)
        reason = DATA if folder.is_relative_to(self._study.root) else OUTSIDE
        self._list(
            {"name": read["folder"], "ending": ending, "reason": reason, "digest": fingerprint}
        )

    def _is_declared(self, folder: Path) -> bool:
        return folder in self.declared or any(parent in self.declared for parent in folder.parents)

    def _is_code_or_settings(self, path: Path) -> bool:
        root = self._study.root
        if not path.is_file() or not path.resolve().is_relative_to(root):
            return False  # a link may lead to a private folder
        if path == root / "config/config.yaml":
            return False  # the archive has a config of its own
        return file_kinds.is_code_or_settings(path, path.relative_to(root))

    def _withhold(self, path: Path, secrets: dict[str, str]) -> None:
        place = secret_files.where(path, secrets)
        self.notes.append(f"Warning: {self._name(path)} is withheld for a secret ({place}).")
        plain = file_digest(path)
        self.salted[plain] = digests.salted(plain, self._salt)
        self._list({"name": self._name(path), "reason": WITHHELD, "digest": self.salted[plain]})

    def _list(self, entry: NotHeld) -> None:
        self._not_held[not_held.label(entry)] = entry

    def _name(self, path: Path) -> str:
        return locations.shorten(path, self._study.root)

    def _resolved(self, name: str) -> Path:
        return locations.expand(name, self._study.root)

    def _unresolved(self, name: str) -> Path:
        return locations.unresolved(name, self._study.root)


def _require(path: Path) -> None:
    if not path.exists():
        raise RigError(f"Nothing was archived: it needs {path}, which is not here.")


def _is_small(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= secret_files.SMALL_BYTES
