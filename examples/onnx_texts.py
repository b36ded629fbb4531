"""Answers with an exported model of texts, without netapix: `python onnx_texts.py model.onnx "Where is my card?"`.

It needs numpy, onnxruntime, regex, and tokenizers below 1.0. All else comes from the export's metadata.
"""

import json
import math
import sys
import unicodedata
from collections import Counter

import numpy as np
import onnxruntime
import regex
from tokenizers import Tokenizer

MAX_WORD_LENGTH = 40  # characters of a word that its character n-grams are taken from


class TextModel:
    """An export whose input is a bag of n-grams for each column, an encoder's tokens, or the two in that order."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        properties = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(text) for key, text in properties.items() if key != "netapix"}
        self.bags = [Bag(column, self.metadata["word_pattern"]) for column in self.metadata.get("kinds", [])]
        self.tokens = self.metadata.get("tokens")
        if self.tokens:
            self.tokenizer = Tokenizer.from_str(properties["tokenizer"])
            self.tokenizer.enable_truncation(self.tokens["max_tokens"])
            self.tokenizer.enable_padding(length=self.tokens["max_tokens"], pad_id=0)

    def predict(self, rows):
        """The outputs for some rows, each a dict from a column's name to its text."""
        return self.session.run(None, {"input": np.array([self.encode(row) for row in rows], np.float32)})[0]

    def encode(self, row):
        row = {name: unicodedata.normalize("NFC", text.strip()) for name, text in row.items()}
        values = [value for bag in self.bags for value in bag.encode(row[bag.column["name"]])]
        if self.tokens:
            text = self.tokens["separator"].join(row[name] for name in self.tokens["columns"] if row[name])
            values += self.tokenizer.encode(self.tokens["prefix"] + text).ids
        return values


class Bag:
    """One column's bag: `length` pairs of an n-gram's token and its TF-IDF weight."""

    def __init__(self, column, word_pattern):
        if column["kind"] != "text" or column["ordered"]:
            raise ValueError(f"this example cannot encode the column '{column['name']}'")
        self.column = column
        self.word = regex.compile(word_pattern, regex.VERSION1)
        self.indices = {ngram: index for index, ngram in enumerate(column["grams"])}

    def ngrams(self, text):
        words = self.word.findall(unicodedata.normalize("NFKC", text).lower().replace("’", "'"))
        for size in range(1, self.column["word_grams"] + 1):
            yield from (" ".join(words[start : start + size]) for start in range(len(words) - size + 1))
        for word in words:
            padded = f" {word[:MAX_WORD_LENGTH]} "
            for size in range(2, self.column["letter_grams"] + 1):
                yield from ("\t" + padded[start : start + size] for start in range(len(padded) - size + 1))

    def encode(self, text):
        column = self.column
        counts = Counter(self.indices[ngram] for ngram in self.ngrams(text) if ngram in self.indices)
        weights = {}
        for index, count in sorted(counts.items()):
            idf = 1 + math.log((1 + column["texts"]) / (1 + column["counts"][index]))
            weights[index] = (1 + math.log(count)) * idf
        norm = math.hypot(*weights.values())
        heaviest = sorted(weights, key=weights.get, reverse=True)[: column["length"]]
        pairs = [value for index in heaviest for value in (column["first"] + index, weights[index] / norm)]
        return pairs + [0] * (2 * column["length"] - len(pairs))


if __name__ == "__main__":
    model = TextModel(sys.argv[1])
    name, *other_names = model.metadata["columns"]
    if other_names:
        sys.exit("This model takes several columns; call TextModel.predict with a dict for each row.")
    for text, output in zip(sys.argv[2:], model.predict([{name: text} for text in sys.argv[2:]]), strict=True):
        classes = model.metadata.get("classes")
        print(f"{classes[output.argmax()]} ({output.max():.0%})" if classes else output, text, sep="\t")
