"""A model on the Hugging Face hub, or its cached files when the hub cannot be reached."""

import glob
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_MAX_SKIPPED_BYTES = 2**26


@dataclass(frozen=True)
class Repository:
    name: str
    folder: Path  # in the cache, and named after the revision
    files: list[str]
    failure: str | None  # why the hub could not list the files; `files` are then those in the cache

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Repository":
        """Asks for config.json first, as transformers does. That pins the revision, and fails early on a wrong name."""
        from huggingface_hub import constants, model_info

        with hub_errors(name):
            folder = _snapshot_folder(name, revision)
        try:
            listed = model_info(name, revision=folder.name, timeout=_TIMEOUT_SECONDS).siblings or []
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            failure = explain_error(name, error)
            if not constants.HF_HUB_OFFLINE:
                log.warning("Using the cache's copy of %s. %s", name, failure)
            cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            return cls(name, folder, cached, failure)
        return cls(name, folder, [file.rfilename for file in listed], None)

    @property
    def revision(self) -> str:
        return self.folder.name

    def fetch(self, files: Iterable[str]) -> None:
        from huggingface_hub import snapshot_download

        missing = [glob.escape(file) for file in files if not (self.folder / file).is_file()]
        if missing:
            with hub_errors(self.name):
                snapshot_download(self.name, revision=self.revision, allow_patterns=missing)

    def read_range(self, file: str, start: int, size: int) -> bytes:
        """Some bytes of a file that is not downloaded. There are fewer at the file's end."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"range": f"bytes={start}-{start + size - 1}"}
        url = hf_hub_url(self.name, file, revision=self.revision)
        # Streamed, so that a mirror that ignores the range does not send the weights.
        with hub_errors(self.name), get_session().stream("GET", url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            skipped = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            if skipped > _MAX_SKIPPED_BYTES:
                raise ValueError(f"The server cannot send a part of {file}. Download it, and give its path.")
            return next(response.iter_bytes(skipped + size), b"")[skipped:]


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} is not a folder, and could not be fetched. {explain_error(name, error)}") from error


def _snapshot_folder(name: str, revision: str | None) -> Path:
    """GGUF files and adapters come without a config.json. The client notes the commit all the same."""
    from huggingface_hub import constants, errors, hf_hub_download
    from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except errors.EntryNotFoundError:
        storage = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        revision = revision or "main"
        ref = storage / "refs" / revision
        commit = ref.read_text() if ref.is_file() else revision
        if not REGEX_COMMIT_HASH.fullmatch(commit):
            raise
    folder = storage / "snapshots" / commit
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def explain_error(name: str, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    # The client wraps the true cause in one about its cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set. Unset it to download what the cache lacks."
    if not isinstance(error, errors.HfHubHTTPError):
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, OSError | ValueError):
            return cause
        return f"{constants.ENDPOINT} cannot be reached ({cause}). Check the connection."
    status = error.response.status_code
    message = error.server_message or error.response.reason_phrase
    reason = "".join(filter(str.isprintable, message))
    answer = f"Hugging Face answered {status}: {reason.rstrip('.'):.500}."
    if isinstance(error, errors.GatedRepoError):
        log_in = ", and log in with `hf auth login`" if status == 401 else ""
        return f"{answer}\nThe model is gated. Accept its terms at {constants.ENDPOINT}/{name}{log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{answer}\n--revision must be one of its branches, tags or commits."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{answer}\nIt has no {error.response.url.path.rpartition('/')[2]}, so it is not a whole checkpoint."
    if status in (401, 404):
        return f"{answer}\n{_advice_on_access(status)}"
    return answer


def _advice_on_access(status: int) -> str:
    from huggingface_hub import get_token

    if not get_token():  # without one, the hub answers the same for a private model as for a missing one
        return "Check the name. A private model needs `hf auth login`."
    if status == 401:
        return "Your token was refused. Set HF_TOKEN to a valid one, or unset it and run `hf auth login`."
    return "Check the name, and that your account may see the model."
