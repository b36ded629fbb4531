"""Fetches a model's files from Hugging Face, or finds them in a folder. Weights are safetensors, and never a pickle."""

import contextlib
import errno
import json
import logging
import os
import re
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from netapix import limits, notices
from netapix.errors import UnavailableError, WeightsError
from netapix.formats import tensors

T = TypeVar("T")

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
_MEMORY_PER_FILE_BYTE = 4  # an estimate, for reading the weights
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)


class _NotServedError(UnavailableError):
    """A 404 without the hub's error code, as mirrors send. Either the model or only the mirror lacks the file."""


def is_hub_name(name: str) -> bool:
    """True for a name like `facebook/dinov2-small` that the hub allows."""
    if not _HUB_NAME.fullmatch(name):
        return False
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


class ModelFiles:
    """The files of a model in a folder or, without one, on the hub. Cached files need no network."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name = name
        self._folder = folder

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in one of its JSON files, or None if it has no such file."""
        path = self._path(filename)
        return None if path is None else _parse_json(path, filename, dict)

    def read_optional_json(self, filename: str) -> dict[str, Any] | None:
        """As `read_json`, for a file that the model may lack. The cache does not always say so, and then it warns."""
        try:
            return self.read_json(filename)
        except UnavailableError:
            if not self._has_cached_weights():
                raise
        self._warn_of_uncached(filename)
        return None

    def _warn_of_uncached(self, filename: str) -> None:
        notices.warn(
            f"{self.name}: its {filename} is not in the cache and cannot be fetched, so it is taken to have none; "
            "if it has one, answers may be wrong until this is run once online"
        )

    def find_file(self, filename: str, is_rare: bool = False) -> Path | None:
        """The path of a file that many models lack, so that a mirror's plain 404 is taken to say so.

        Offline, a model whose weights are cached is taken to lack it too, with a warning unless it `is_rare`.
        """
        try:
            return self._path(filename)
        except _NotServedError:
            return None
        except UnavailableError:
            if not self._has_cached_weights():
                raise
        if not is_rare:
            self._warn_of_uncached(filename)
        return None

    def read_json_or_empty(self, filename: str, kind: type[T], is_rare: bool = False) -> T:
        """The list or the dict in a file that `find_file` finds, or else an empty one."""
        path = self.find_file(filename, is_rare)
        return kind() if path is None else _parse_json(path, filename, kind)

    def card_title(self) -> str:
        """The first heading of the model card in a folder, whose own name may say nothing. Else it is empty."""
        path = self._cached("README.md") if self._folder else None
        match = path and re.search(r"(?m)^#+ (.*)", path.read_text("utf-8", "replace"))
        return match[1] if match else ""

    def read_rare_json(self, filename: str) -> dict[str, Any] | None:
        """As `read_json`, for a file that few models have. It is asked for only until the weights have been fetched."""
        if self._has_cached_weights() and not self._cached(filename):
            return None
        with contextlib.suppress(_NotServedError):
            return self.read_json(filename)
        return None

    def weight_files(self) -> list[Path]:
        """The safetensors file or shards, which are downloaded if need be."""
        if self._folder is None and not self._has_cached_weights():
            notices.note(
                f"Fetching {self.name}. Its licence is {self._licence()}: see https://huggingface.co/{self.name}"
            )
        is_known_to_be_sharded = self._cached(SHARD_INDEX_FILE) and not self._cached(WEIGHTS_FILE)
        single_file = None if is_known_to_be_sharded else self._path(WEIGHTS_FILE)
        if single_file:
            return [single_file]
        paths = []
        for shard in self._shard_names():
            path = self._path(shard)
            if path is None:
                raise WeightsError(f"it lacks {shard}, one of the parts of its weights; copy that too")
            paths.append(path)
        if not paths:
            raise WeightsError(f"it has no {WEIGHTS_FILE}, and a pickle is never read; save it again as safetensors")
        return paths

    def read_weights(self) -> tensors.Tensors:
        paths = self.weight_files()
        file_bytes = sum(path.stat().st_size for path in paths)
        limits.require_memory(_MEMORY_PER_FILE_BYTE * file_bytes, self.name, "choose a smaller model")
        weights: tensors.Tensors = {}
        for path in paths:
            weights |= tensors.from_bytes(path.read_bytes(), path)
        return weights

    def _shard_names(self) -> list[str]:
        index = self.read_json(SHARD_INDEX_FILE) or {}
        names = sorted(set(index.get("weight_map", {}).values()))
        if any(Path(name).name != name for name in names):  # which could lead out of the folder
            raise WeightsError(f"its {SHARD_INDEX_FILE} names a file in another folder")
        return names

    def _has_cached_weights(self) -> bool:
        if self._cached(WEIGHTS_FILE):
            return True
        return bool(self._cached(SHARD_INDEX_FILE)) and all(map(self._cached, self._shard_names()))

    def _licence(self) -> str:
        """The licence that the model card names."""
        try:
            card_path = self._path("README.md")
        except UnavailableError:  # if the weights fail too, the message is about them
            return "not known"
        card = card_path.read_text("utf-8", "replace") if card_path else ""
        match = re.search(r"(?m)^license:\s*(?:- )?(\S+)", card)
        return match[1] if match else "not stated"

    def _look_up(self, filename: str) -> object:
        """The file's path in the hub's cache, None if it is not cached, or a sentinel if it is known not to exist."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, filename)

    def _cached(self, filename: str) -> Path | None:
        """The file's path, if it is on this machine."""
        if self._folder:
            path = self._folder / filename
            return path if path.is_file() else None
        cached = self._look_up(filename)
        return Path(cached) if isinstance(cached, str) else None

    def _path(self, filename: str) -> Path | None:
        """The local path of one of the model's files, which is downloaded if need be. None if it has no such file."""
        if self._folder is None and self._look_up(filename) is None:
            return self._download(filename)
        return self._cached(filename)

    def _download(self, filename: str) -> Path | None:
        """Download one file, or return None if the model lacks it. Any other failure is an `UnavailableError`."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        has_answered = False
        try:
            with _quiet_hub_logger():
                # Without a network this fails at once, where a download would retry for half a minute.
                with contextlib.suppress(errors.HfHubHTTPError):
                    get_hf_file_metadata(hf_hub_url(self.name, filename))
                has_answered = True
                return Path(hf_hub_download(self.name, filename))
        except errors.GatedRepoError:
            problem = (
                f"this model is gated; accept its terms at https://huggingface.co/{self.name}, and run `hf auth login`"
            )
        except errors.RepositoryNotFoundError:
            problem = (
                "there is no such folder, and no such model on Hugging Face; "
                "check the name, or run `hf auth login` if it is private"
            )
        except Exception as error:  # the hub's client and its HTTP library raise many kinds
            is_offline_and_uncached = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_offline_and_uncached:
                return None
            cache_problem = _cache_problem(error) if has_answered else None
            problem = cache_problem or self._network_problem(error, filename)
            if _http_status(error) == HTTPStatus.NOT_FOUND:
                raise _NotServedError(f"{self.name}: {problem}") from None
        raise UnavailableError(f"{self.name}: {problem}")

    def _network_problem(self, error: Exception, filename: str) -> str:
        from huggingface_hub import constants

        status = _http_status(error)
        if constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE forbids fetching it; unset that"
        elif status:
            cause = f"Hugging Face refuses it (status {status}); try again later"
        else:
            cause = "Hugging Face cannot be reached; try again online"
        state = "there is no such folder, no such model has been fetched,"
        if self._cached("config.json"):
            state = f"its {filename} has not been fetched,"
        return f"{state} and {cause}, or copy its files into a folder and name that"


def _parse_json(path: Path, filename: str, kind: type[T]) -> T:
    with contextlib.suppress(ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        if isinstance(content, kind):
            return content
    raise WeightsError(f"its {filename} is damaged")


def _http_status(error: Exception) -> int | None:
    """The status of the reply that made a download fail, if there was a reply."""
    response = getattr(error.__cause__ or error, "response", None)
    return getattr(response, "status_code", None)


def _cache_problem(error: Exception) -> str | None:
    """What is wrong with the cache's folder, if that made a download fail."""
    from huggingface_hub import constants

    for code in (*_FULL_DISK, *_UNWRITABLE):
        # The client's native downloader passes on only the system's words.
        if getattr(error, "errno", None) == code or f"{os.strerror(code)} (os error" in str(error):
            remedy = "free some space" if code in _FULL_DISK else "make that folder writable"
            return (
                f"it cannot be saved in {constants.HF_HUB_CACHE} ({os.strerror(code)}); "
                f"{remedy}, or set HF_HUB_CACHE to another folder"
            )
    return None


@contextlib.contextmanager
def _quiet_hub_logger() -> Iterator[None]:
    """Silence the hub's client, which logs every retry, since we say what went wrong in one line."""
    logger = logging.getLogger("huggingface_hub")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
