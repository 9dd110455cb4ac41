"""`--push-to-hub`: checks the repository before the work, and uploads the model once it has passed."""

import glob
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from snugfit.checkpoint import sidefiles
from snugfit.checkpoint.copying import listed
from snugfit.checkpoint.hub import explain_error
from snugfit.checkpoint.output import names_a_file
from snugfit.checkpoint.ownership import GGUF_FILE, checkpoint_files
from snugfit.checkpoint.reader import CONFIG
from snugfit.checkpoint.record import CARD
from snugfit.utils.errors import InputError, SnugfitError
from snugfit.utils.machine import torchrun_size

log = logging.getLogger(__name__)

_IN_NEW_REPOSITORY = (".gitattributes", CARD)
# An engine would take these for part of the new model.
_OF_A_MODEL = (
    CONFIG,
    GGUF_FILE,
    *sidefiles.WEIGHTS,
    *sidefiles.INDEXES,
    *sidefiles.CONSOLIDATED,
    *sidefiles.ADAPTER,
    *sidefiles.QUANTIZATION_CONFIGS,
    *sidefiles.TOKENIZER,
    *sidefiles.TEMPLATES,
    *sidefiles.SETTINGS,
)


@dataclass(frozen=True)
class Upload:
    repository: str
    is_public: bool
    out: Path
    overwrite: bool

    @classmethod
    def checked(cls, repository: str | None, public: bool, out: Path, overwrite: bool) -> "Upload | None":
        """Changes nothing on the hub. Returns None if this process has nothing to upload."""
        if repository is None:
            if public:
                raise InputError("--public goes with --push-to-hub.")
            return None
        _check_name(repository)
        if torchrun_size() > 1 and os.environ.get("RANK", "0") != "0":  # only the first rank's machine needs a token
            return None
        upload = cls(repository, public, out, overwrite)
        with upload._hub_errors():
            _check_token(repository)
            upload._check_repository()
        return upload

    def send(self, has_passed: bool) -> None:
        if not has_passed:
            log.warning("The model failed its verification, so nothing is uploaded to %s.", self.repository)
            return
        is_file = self.out.is_file()
        files = [self.out.name] if is_file else [path.as_posix() for path in checkpoint_files(self.out)]
        stale: list[str] = []
        try:
            with self._hub_errors():
                _api().create_repo(self.repository, private=not self.is_public, exist_ok=True)
                repository = self._check_repository()  # hours may have passed
                if not is_file:
                    stale = _stale_files(repository, files)
                self._commit(self.out.parent if is_file else self.out, files, stale)
        except _RefusedError as error:
            raise SnugfitError(f"{error}\nThe model passed, and is in {self.out}. Nothing was uploaded.") from None
        except (InputError, KeyboardInterrupt) as error:
            retry = f"The model passed, and is in {self.out}. To upload it:\n  {self._command(files, stale)}"
            if isinstance(error, KeyboardInterrupt):
                log.warning("%s", retry)
                raise
            raise SnugfitError(f"{error}\n{retry}") from error
        visibility = "private" if repository.private else "public"
        log.warning("Uploaded to %s/%s, which is %s.", _api().endpoint, self.repository, visibility)

    def _check_repository(self) -> Any:
        """Returns what the hub says of the repository, or None if there is none yet."""
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            repository = _api().model_info(self.repository)
        except RepositoryNotFoundError:
            return None
        if not repository.private and not self.is_public:
            raise _RefusedError(
                f"{self.repository} exists and is public. Pass --public to publish the model, or name a new repository."
            )
        if repository.private and self.is_public:
            raise _RefusedError(
                f"{self.repository} exists and is private, and making it public would publish its history too. "
                "Leave out --public, or change that in its settings."
            )
        files = _files_of(repository)
        if names_a_file(self.out):
            in_the_way = [file for file in files if file == self.out.name]
        else:
            in_the_way = [file for file in files if file not in _IN_NEW_REPOSITORY]
        if in_the_way and not self.overwrite:
            raise _RefusedError(
                f"{self.repository} already holds {listed(in_the_way)}. Pass --overwrite to replace the model there."
            )
        return repository

    def _commit(self, folder: Path, files: list[str], stale: list[str]) -> None:
        """There is one commit, so that the repository never holds part of a model."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        operations: list[Any] = [CommitOperationDelete(file) for file in stale]
        operations += [CommitOperationAdd(file, folder / file) for file in files]
        _api().create_commit(self.repository, operations, commit_message="Upload a model that snugfit verified")

    def _command(self, files: list[str], stale: list[str]) -> str:
        """The same upload, by the hub's own program. It names each file, since the folder may hold the user's too."""
        argv = ["hf", "upload", self.repository, str(self.out.absolute()), "."]
        argv.append("--no-private" if self.is_public else "--private")
        if self.out.is_dir():
            argv += [f"--include={glob.escape(file)}" for file in files]
            argv += [f"--delete={glob.escape(file)}" for file in stale]
        return shlex.join(argv)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except SnugfitError:
            raise
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            raise InputError(f"Cannot upload to {self.repository}. {explain_error(self.repository, error)}") from error


class _RefusedError(InputError):
    """The repository is not as the options say, so the same upload is not to be tried again."""


def _api() -> Any:
    from huggingface_hub import HfApi

    return HfApi()


def _files_of(repository: Any) -> list[str]:
    return [file.rfilename for file in repository.siblings or ()]


def _stale_files(repository: Any, new_files: list[str]) -> list[str]:
    others = [file for file in _files_of(repository) if file not in new_files]
    return [file for file in others if sidefiles.is_named(Path(file), _OF_A_MODEL)]


def _check_name(repository: object) -> None:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    advice = f"--push-to-hub takes OWNER/NAME, not {repository!r}."
    if not isinstance(repository, str) or repository.count("/") != 1:
        raise InputError(advice)
    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise InputError(f"{advice} {error}") from None


def _check_token(repository: str) -> None:
    """Refuses a token that plainly cannot write there. Only creating the repository would tell for sure."""
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_OFFLINE:
        raise InputError("--push-to-hub cannot go with HF_HUB_OFFLINE. Unset it.")
    if not get_token():
        raise InputError("--push-to-hub needs a token that can write. Run `hf auth login`, or set HF_TOKEN.")
    account = _api().whoami()
    owner = repository.partition("/")[0]
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read" or not _is_in_scope(token, [owner, repository]):
        raise InputError(f"Your token may not write to {repository}. Run `hf auth login` with one that may.")
    owners = [account["name"]]
    owners += [org["name"] for org in account.get("orgs", ()) if org.get("roleInOrg") != "read"]
    if owner.lower() not in map(str.lower, owners):
        raise InputError(f"--push-to-hub {repository}: you may write only under {', '.join(owners)}.")


def _is_in_scope(token: dict[str, Any], names: list[str]) -> bool:
    """A fine-grained token lists the accounts and repositories that it may write to."""
    if "fineGrained" not in token:
        return True
    for scope in token["fineGrained"].get("scoped", ()):
        name = scope.get("entity", {}).get("name")
        may_write = any(fnmatchcase(permission, "repo.*write") for permission in scope.get("permissions", ()))
        if may_write and (name is None or name.lower() in map(str.lower, names)):
            return True
    return False
