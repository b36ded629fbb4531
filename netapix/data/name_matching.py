"""Matches each input file with its target by name, as `7.jpg` with `7_mask.png`, or `7_left.jpg` with `7_truth.png`.

A name's *key* is what the two share, such as `7`, and its *ending* is the rest of its stem, such as `_left`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from netapix.formats import files

# Words that name a file's role, as in `x_mask` and `img_x`.
_MASK_PREFIX = r"(?<![^/])(mask|gt|label|seg|truth)"
_IMAGE_PREFIX = r"(?<![^/])(image|img)"
MASK_AFFIX = re.compile(rf"(?i)[-_ .](masks?|gt|labels?|seg|segmentation|truth)$|{_MASK_PREFIX}[-_ ]")
_IMAGE_AFFIX = re.compile(rf"(?i)[-_ .](image|img|sat|rgb)$|{_IMAGE_PREFIX}[-_ ]")
# The same, or with no separator before a number, as in `mask7`. That may also be part of a sample's name.
LOOSE_MASK_AFFIX = re.compile(rf"{MASK_AFFIX.pattern}|{_MASK_PREFIX}(?=[0-9])")
_LOOSE_IMAGE_AFFIX = re.compile(rf"{_IMAGE_AFFIX.pattern}|{_IMAGE_PREFIX}(?=[0-9])")
# An ending starts at a separator within the file's own name, or at a letter after a digit.
_ENDING_START = re.compile(r"(?<=[^-_ ./])[-_ .](?=[^/]*$)|(?<=[0-9])[a-zA-Z](?=[^/]*$)")
_NUMBER_WORD = re.compile(r"[-_ .][0-9]+(?![0-9a-zA-Z])")

Matches: TypeAlias = dict[str, list[str]]  # each matched input's targets; more than one means that it is ambiguous


def match_names(inputs: Sequence[str], targets: Sequence[str]) -> Matches:
    """Match by the first rule that serves most inputs: equal stems or words for roles, looser words, or endings."""
    targets_by_stem = defaultdict(list)
    for name in targets:
        targets_by_stem[files.stem(name)].append(name)
    stem_matches = _match_stems(inputs, list(targets_by_stem))
    return {
        name: [target for stem in stems for target in targets_by_stem[stem]] for name, stems in stem_matches.items()
    }


def is_majority(count: int, total: int) -> bool:
    return 2 * count > total


def _match_stems(inputs: Sequence[str], target_stems: Sequence[str]) -> Matches:
    """As `match_names`, with each target as its stem."""
    matches = _match_by_roles(inputs, target_stems, _IMAGE_AFFIX, MASK_AFFIX)
    if is_majority(len(matches), len(inputs)):
        return matches
    loose_matches = _match_by_roles(inputs, target_stems, _LOOSE_IMAGE_AFFIX, LOOSE_MASK_AFFIX)
    if is_majority(len(loose_matches), len(inputs)):
        return loose_matches
    for ending in _usual_endings(inputs):
        by_endings = _match_by_endings(inputs, ending, target_stems)
        if is_majority(len(by_endings), len(inputs)):
            return by_endings
    return matches


def _match_by_roles(
    inputs: Sequence[str], target_stems: Sequence[str], image_role: re.Pattern[str], mask_role: re.Pattern[str]
) -> Matches:
    targets_by_key = defaultdict(list)
    for stem in target_stems:
        targets_by_key[mask_role.sub("", stem)].append(stem)
    targets_by_key.update({stem: [stem] for stem in target_stems})  # an equal stem wins
    matches = {}
    for name in inputs:
        stem = files.stem(name)
        key = stem if stem in targets_by_key else image_role.sub("", stem)
        if key in targets_by_key:
            matches[name] = targets_by_key[key]
    return matches


def _splits(stem: str) -> Iterator[tuple[str, str]]:
    """Each (key, ending) that a stem can be cut into between two words, from the longest key to the shortest."""
    yield stem, ""
    for match in reversed(list(_ENDING_START.finditer(stem))):
        yield stem[: match.start()], stem[match.start() :]


def _usual_endings(names: Sequence[str]) -> list[str]:
    """The endings that most of the names have, from the shortest, which is empty."""
    counts = Counter(ending for name in names for _, ending in _splits(files.stem(name)))
    return sorted((ending for ending, count in counts.items() if is_majority(count, len(names))), key=len)


def _match_by_endings(inputs: Sequence[str], input_ending: str, target_stems: Sequence[str]) -> Matches:
    """Match the inputs that have this ending with the targets that have their key, and the targets' usual ending.

    Any other target with such a key makes the match ambiguous, as `7_color` does beside `7_labelIds`.
    """
    keys = {
        name: files.stem(name).removesuffix(input_ending) for name in inputs if files.stem(name).endswith(input_ending)
    }
    targets_by_key: dict[str, dict[str, str]] = {key: {} for key in keys.values()}  # and then by ending
    for stem in target_stems:
        for key, ending in _splits(stem):
            if key in targets_by_key:
                if not _differ_in_a_number(input_ending, ending):
                    targets_by_key[key][ending] = stem
                break
    counts = Counter(ending for targets in targets_by_key.values() for ending in targets)
    usual_ending = max(counts, key=counts.__getitem__, default=None)
    return {
        name: list(targets_by_key[key].values()) for name, key in keys.items() if usual_ending in targets_by_key[key]
    }


def _differ_in_a_number(first: str, second: str) -> bool:
    """True for endings like `_1_left` and `_2_truth`, or `_day1` and `_day2`, which belong to different samples."""
    both_have_numbers = bool(_NUMBER_WORD.search(first) and _NUMBER_WORD.search(second))
    have_same_words = re.sub("[0-9]", "", first) == re.sub("[0-9]", "", second)
    return first != second and (both_have_numbers or have_same_words)
