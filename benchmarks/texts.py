"""Embedding a column of texts with MiniLM, from strings to vectors, beside PyTorch and ONNX Runtime."""

from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.race import race

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"  # the same weights, with an open length
BATCH_SIZES = (32, 64)  # the peers get the better one; 16 and 128 are slower


def texts(options):
    """Each `--data` is a CSV file with a column `text`."""
    yield "Texts", "netapix, seconds", "PyTorch", "ONNX Runtime", "Over the faster"
    for path in map(Path.resolve, map(Path, options.data)):
        contenders = {"netapix": ("netapix_embed", {"threads": options.threads})}
        for peer in ("torch", "onnx"):
            for size in BATCH_SIZES:
                contenders[f"{peer} {size}"] = f"{peer}_embed", {"threads": options.threads, "batch": size}
        results = race(path, contenders, options.rounds)
        ours = results["netapix"].seconds
        peers = [min(results[f"{peer} {size}"].seconds for size in BATCH_SIZES) for peer in ("torch", "onnx")]
        count = f"{len(read_texts(path)):,}"
        yield count, *(f"{seconds:.2f}" for seconds in (ours, *peers)), f"{min(peers) / ours:.2f}"


def read_texts(path):
    return pl.read_csv(path)["text"].to_list()


def embed_in_sorted_batches(texts, batch_size, forward):
    """A peer's embeddings. `forward` takes a batch's ids and mask, and gives its tokens' vectors."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed():
        all_ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(ids) for ids in all_ids])
        sums = []
        for start in range(0, len(order), batch_size):
            batch = [all_ids[row] for row in order[start : start + batch_size]]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
            mask = (ids > 0).astype(np.int64)
            sums.append((mask[:, None].astype(np.float32) @ forward(ids, mask))[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed
