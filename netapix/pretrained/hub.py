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

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Files:
    """A model's files by their names. What is in the hub's cache is taken without asking the network."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name = name
        self._folder = folder

    def settings(self, file: str, required: bool = True) -> dict[str, Any]:
        if (path := self._path(file)) is None:
            if required:
                raise WeightsError(f"it has no {file}")
            return {}
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(settings := json.loads(path.read_bytes()), dict):
                return settings
        raise WeightsError(f"its {file} is damaged")

    def weight_files(self) -> list[Path]:
        fresh = self._folder is None and not (self._cached(WEIGHTS) or self._cached(INDEX))
        if fresh:
            notices.note(
                f"Fetching {self.name}. Its licence is {self._licence()}: see https://huggingface.co/{self.name}"
            )
        if path := self._path(WEIGHTS):
            return [path]
        shards = sorted(set(self.settings(INDEX, required=False).get("weight_map", {}).values()))
        paths = [path for shard in shards if Path(shard).name == shard and (path := self._path(shard))]
        if not paths or len(paths) < len(shards):
            raise WeightsError(f"it has no {WEIGHTS}, and a pickle is never read; save it again as safetensors")
        return paths

    def weights(self) -> tensors.Tensors:
        paths = self.weight_files()
        limits.require_memory(4 * sum(path.stat().st_size for path in paths), self.name, "choose a smaller model")
        return {name: array for path in paths for name, array in tensors.from_bytes(path.read_bytes(), path).items()}

    def _licence(self) -> str:
        card = self._path("README.md")
        found = card and re.search(r"(?m)^license:\s*(?:- )?(\S+)", card.read_text("utf-8", "replace"))
        return found[1] if found else "not stated"

    def _cached(self, file: str) -> object:
        """A path; or None if the cache does not know; or else a mark that the model has no such file."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, file)

    def _path(self, file: str) -> Path | None:
        if self._folder:
            return path if (path := self._folder / file).is_file() else None
        if (cached := self._cached(file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        try:
            with _quiet():
                # Without a network this fails at once, where a download would retry for half a minute.
                with contextlib.suppress(errors.HfHubHTTPError):
                    get_hf_file_metadata(hf_hub_url(self.name, file))
                return Path(hf_hub_download(self.name, file))
        except errors.GatedRepoError:
            remedy = f"accept its terms at https://huggingface.co/{self.name}, and run `hf auth login`"
            raise UnavailableError(f"{self.name}: this model is gated; {remedy}") from None
        except errors.RepositoryNotFoundError:
            remedy = "check the name, or run `hf auth login` if it is private"
            raise UnavailableError(
                f"{self.name}: there is no such folder, and no such model on Hugging Face; {remedy}"
            ) from None
        except Exception as error:  # the hub's client and its HTTP library raise many kinds
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
            cause = f"refuses it (status {status})" if status else "cannot be reached"
            raise UnavailableError(
                f"{self.name}: this model has not been fetched, and Hugging Face {cause}; "
                "try again online, or copy its files into a folder and name that"
            ) from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The client logs every retry, and we say what went wrong in one line."""
    logger = logging.getLogger("huggingface_hub")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)
