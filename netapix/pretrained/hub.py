"""Fetches a model's files from Hugging Face, or finds them in a folder. Weights are safetensors, and never a pickle."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netapix import limits, notices
from netapix.errors import UnavailableError, WeightsError
from netapix.formats import tensors

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
_MEMORY_PER_FILE_BYTE = 4  # an estimate, for reading the weights


class ModelFiles:
    """The files of a model in a folder or, without one, on the hub. Cached files need no network."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name = name
        self._folder = folder

    def read_json(self, filename: str, required: bool = True) -> dict[str, Any]:
        """The object in one of its JSON files, or an empty one if an optional file is absent."""
        path = self._path(filename)
        if path is None:
            if required:
                raise WeightsError(f"it has no {filename}")
            return {}
        with contextlib.suppress(ValueError, RecursionError):
            content = json.loads(path.read_bytes())
            if isinstance(content, dict):
                return content
        raise WeightsError(f"its {filename} is damaged")

    def weight_files(self) -> list[Path]:
        """The safetensors file or shards, which are downloaded if need be."""
        needs_download = self._folder is None and not (self._cached(WEIGHTS_FILE) or self._cached(SHARD_INDEX_FILE))
        if needs_download:
            notices.note(
                f"Fetching {self.name}. Its licence is {self._licence()}: see https://huggingface.co/{self.name}"
            )
        single_file = self._path(WEIGHTS_FILE)
        if single_file:
            return [single_file]
        shards = sorted(set(self.read_json(SHARD_INDEX_FILE, required=False).get("weight_map", {}).values()))
        plain_names = [shard for shard in shards if Path(shard).name == shard]  # others could lead out of the folder
        paths = [path for path in map(self._path, plain_names) if path]
        if not paths or len(paths) < len(shards):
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

    def _licence(self) -> str:
        """The licence that the model card names."""
        card_path = self._path("README.md")
        card = card_path.read_text("utf-8", "replace") if card_path else ""
        match = re.search(r"(?m)^license:\s*(?:- )?(\S+)", card)
        return match[1] if match else "not stated"

    def _cached(self, filename: str) -> object:
        """The file's path in the hub's cache, None if it is not cached, or a sentinel if it is known not to exist."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, filename)

    def _path(self, filename: str) -> Path | None:
        """The local path of one of the model's files, which is downloaded if need be. None if it has no such file."""
        if self._folder:
            path = self._folder / filename
            return path if path.is_file() else None
        cached = self._cached(filename)
        if cached is None:
            return self._download(filename)
        return Path(cached) if isinstance(cached, str) else None

    def _download(self, filename: str) -> Path | None:
        """Download one file, or return None if the model lacks it. Any other failure is an `UnavailableError`."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        try:
            with _quiet_hub_logger():
                # Without a network this fails at once, where a download would retry for half a minute.
                with contextlib.suppress(errors.HfHubHTTPError):
                    get_hf_file_metadata(hf_hub_url(self.name, filename))
                return Path(hf_hub_download(self.name, filename))
        except errors.GatedRepoError:
            remedy = f"accept its terms at https://huggingface.co/{self.name}, and run `hf auth login`"
            raise UnavailableError(f"{self.name}: this model is gated; {remedy}") from None
        except errors.RepositoryNotFoundError:
            remedy = "check the name, or run `hf auth login` if it is private"
            raise UnavailableError(
                f"{self.name}: there is no such folder, and no such model on Hugging Face; {remedy}"
            ) from None
        except Exception as error:  # the hub's client and its HTTP library raise many kinds
            is_offline_and_uncached = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_offline_and_uncached:
                return None
            response = getattr(error.__cause__ or error, "response", None)
            status = getattr(response, "status_code", None)
            cause = f"refuses it (status {status})" if status else "cannot be reached"
            raise UnavailableError(
                f"{self.name}: this model has not been fetched, and Hugging Face {cause}; "
                "try again online, or copy its files into a folder and name that"
            ) from None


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
