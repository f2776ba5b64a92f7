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
    """The config names some files, and the user has declared others. Jobs used the rest unasked.

    Of those, only the study's own code and settings are held, since anything else may be private.
    """

    def __init__(self, study: Study, records: list[Record], snakefiles: Iterable[Path]) -> None:
        self._study = study
        self._salt = digest([record.get("attempt") for record in records])[:16]
        self.code: set[Path] = set()  # with the settings
        self.data: set[Path] = set()
        self.salted: dict[str, str] = {}  # for the plain digest of each withheld file
        self.notes: list[str] = []  # for the terminal
        self._not_held: dict[str, NotHeld] = {}

        names = [name for job in study.jobs for name in job.named.data]
        self.declared = {self._resolved(name) for name in names + study.settings.archive.files}
        for path in sorted(self.declared):
            self._hold_declared(path)
        names = [name for job in study.jobs for name in job.named.code]
        names += [job.uses for job in study.jobs if job.uses.endswith(".py")]
        for path in sorted({*map(self._resolved, names), *snakefiles}):
            self._hold_code(path)
        imported = {name: value for each in records for name, value in each["sources"].items()}
        read = {name: value for each in records for name, value in each.get("reads", {}).items()}
        for name, fingerprint in sorted((read | imported).items()):
            self._consider(name, fingerprint, is_imported=name in imported)
        for record in records:
            for folder in not_held.folders_read(record):
                self._consider_folder(folder)
        settings = [name for name in sorted(read) if self._unresolved(name) in self.code]
        if settings := [name for name in settings if Path(name).suffix not in file_kinds.CODE]:
            self.notes.append(f"Archived as settings: {listed(settings, 20)}.")

    @property
    def not_held(self) -> list[NotHeld]:
        return [entry for _, entry in sorted(self._not_held.items())]

    def _hold_declared(self, path: Path) -> None:
        _require(path)
        for file in digests.files_below(path).values() if path.is_dir() else [path]:
            if secrets := secret_files.secrets_in(file):
                raise RigError(
                    f"Nothing was archived: {self._name(file)} is declared, and holds a secret "
                    f"({secret_files.where(file, secrets)}). Take it out, or do not declare the "
                    f"file. If it is no secret, end its line with `# {secret_files.EXEMPTION}`."
                )
            self.data.add(file)

    def _hold_code(self, path: Path) -> None:
        if path in self.code or path in self.data:
            return
        _require(path)
        if secrets := secret_files.secrets_in(path):
            self._withhold(path, secrets)
        else:
            self.code.add(path)

    def _consider(self, name: str, fingerprint: str, *, is_imported: bool) -> None:
        path = self._unresolved(name)  # a file keeps the name that it was found under
        is_in_study = path.is_relative_to(self._study.root)
        if path in self.code or path in self.data:
            return
        if is_in_study and (is_imported or self._is_code_or_settings(path)):
            self._hold_code(path)
        elif path.resolve() in self.data or path.resolve() in self.code:
            self.data.add(path)  # a link to a file that is held
        elif fingerprint.startswith(digests.SALTED):
            self._list({"name": name, "reason": WITHHELD, "digest": fingerprint})
        elif _is_small(path) and (secrets := secret_files.secrets_in(path)):
            self._withhold(path, secrets)
        else:
            if fingerprint.startswith(read_files.BY_SIZE_AND_TIME) and path.is_file():
                fingerprint = digests.cached_digest(path, self._study.root)
            reason = DATA if is_in_study else OUTSIDE
            self._list({"name": name, "reason": reason, "digest": fingerprint})

    def _consider_folder(self, read: read_files.ReadFolder) -> None:
        folder, ending = self._unresolved(read["folder"]), read["ending"]
        if not self.declared.isdisjoint((folder.resolve(), *folder.resolve().parents)):
            if not self.declared.intersection((folder, *folder.parents)):  # it is reached by a link
                self.data.update(Path(file.path) for file in read_files.files_in(folder, ending))
            return
        fingerprint = (
            not_held.digest_of_folder(folder, ending) if folder.is_dir() else read["digest"]
        )
        reason = DATA if folder.is_relative_to(self._study.root) else OUTSIDE
        self._list(
            {"name": read["folder"], "ending": ending, "reason": reason, "digest": fingerprint}
        )

    def _is_code_or_settings(self, path: Path) -> bool:
        """A link may lead to a private folder. And the archive has a config of its own."""
        root = self._study.root
        if not path.is_file() or not path.resolve().is_relative_to(root):
            return False
        if path == root / "config/config.yaml":
            return False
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
