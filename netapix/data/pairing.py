"""Finds images that have a mask, or another image, as their target."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from netapix import notices
from netapix.errors import DataError, counted, listing
from netapix.features.mask import flat_pixels
from netapix.formats import files
from netapix.formats.files import Listing

IMAGES = {"image", "images", "img", "imgs", "jpegimages"}
MASKS = {
    "mask", "masks", "label", "labels", "annotation", "annotations", "gt", "groundtruth", "segmentationclass",
    "trimaps",
}  # fmt: skip
_INPUTS = IMAGES | {
    "input",
    "inputs",
    "noisy",
    "source",
    "low",
    "blur",
    "blurry",
    "blurred",
    "hazy",
    "degraded",
    "before",
}
_OUTPUTS = {"target", "targets", "output", "outputs", "clean", "high", "sharp", "clear", "after"}
_MARK = re.compile(r"(?i)[-_ .](masks?|gt|labels?|seg|segmentation)$|(?<![^/])(mask|gt|label|seg)[-_ ]")
_IMAGE_MARK = re.compile(r"(?i)[-_ .](image|img|sat|rgb)$|(?<![^/])(image|img)[-_ ]")


class Pairs(NamedTuple):
    inputs: Listing
    targets: Listing  # all that there are, in no order
    are_masks: bool


def role_of(name: str) -> tuple[str, str]:
    """A folder's name without the words for parts, and those words: `train_masks` is ("masks", "train")."""
    parts = "training|testing|validation|train|test|valid|val"
    return re.sub(rf"[^a-z]|{parts}", "", name.lower()), "".join(re.findall(parts, name.lower()))


def _images_in(folder: Path) -> Listing:
    from netapix.formats import images

    return Listing(folder, files.names_under(folder, images.suffixes()) if folder.is_dir() else [])


def _subfolders(folder: Path, roles: Collection[str]) -> list[Path]:
    found = sorted(Path(entry) for entry in files.visible(folder) if entry.is_dir())
    return [path for path in found if role_of(path.name)[0] in roles]


def _in_two_folders(folder: Path, target: str | None, task: str | None) -> Pairs | None:
    """`folder` holds the two, or is the first itself or a part within it, as `images/train` is."""
    outputs = MASKS | _OUTPUTS if task in ("images", "masks") else MASKS
    if target and (folder / target).is_dir():
        others = [Path(entry) for entry in files.visible(folder) if entry.is_dir() and entry.name != target]
        others = [path for path in others if not files.holds_a_run(path) and _images_in(path).names]
        candidates = [(others[0], folder / target)] if len(others) == 1 else []
    else:
        inputs = _INPUTS if task in ("images", "masks") else IMAGES
        places = [(path, "") for path in _subfolders(folder, inputs)] + [(folder, ""), (folder.parent, folder.name)]
        candidates = [
            (first / part, second / part)
            for first, part in places
            if role_of(first.name)[0] in inputs
            for second in _subfolders(first.parent, outputs)
            if role_of(first.name)[1] == role_of(second.name)[1]
        ]
    for first, second in candidates:
        if (targets := _images_in(second)).names and (found := _images_in(first)).names:
            return Pairs(found, targets, task == "masks" or (task != "images" and role_of(second.name)[0] in MASKS))
    return None


def _side_by_side(folder: Path, task: str | None) -> Pairs | None:
    """`x.jpg` beside `x.png` or `x_mask.png`."""
    names = _images_in(folder).names
    stems = {files.stem(name) for name in names if files.suffix(name) != ".png"}
    marked = [name for name in names if _MARK.search(files.stem(name))]
    twins = [name for name in names if files.suffix(name) == ".png" and files.stem(name) in stems]
    masks = max(marked, twins, key=len)
    pairs = Pairs(
        Listing(folder, sorted(set(names) - set(masks), key=files.natural)), Listing(folder, masks), task != "images"
    )
    if not masks or 2 * len(_partners(pairs)) <= max(len(masks), len(pairs.inputs.names)):
        return None
    # Class folders may hold the same photo twice, or photos of face masks.
    return pairs if task in ("masks", "images") or _looks_like_a_mask(folder / masks[0]) else None


def _looks_like_a_mask(path: Path) -> bool:
    from netapix.formats import images, masks

    try:
        codes, _ = masks.read(path)
    except images.BadImageError:
        return False
    return 2 * len(flat_pixels(codes)) > codes.size


def find_pairs(folder: Path, target: str | None, task: str | None) -> Pairs | None:
    if task in ("classes", "labels", "numbers") or target == "input":
        return None
    pairs = _in_two_folders(folder, target, task) or _side_by_side(folder, task)
    if pairs is None and task:
        layouts = (
            "images/ beside masks/, or x.jpg beside x.png or x_mask.png" if task == "masks" else "input/ beside target/"
        )
        raise DataError(f"{folder}: to learn {task}, it needs {layouts}; or name the second folder as the target")
    return pairs


def suggests_images(folder: Path) -> bool:
    """Whether it holds two folders like `noisy` and `clean`, with the same names in them."""
    pairs = _subfolders(folder, _OUTPUTS) and _in_two_folders(folder, None, "images")
    return bool(pairs and 2 * len(_partners(pairs)) > len(pairs.inputs.names))


def _partners(pairs: Pairs) -> dict[str, str]:
    """Each image's target, where it has one. Their names may differ by a mark such as `_mask`."""
    by_stem = {_MARK.sub("", files.stem(name)): name for name in pairs.targets.names}
    by_stem |= {files.stem(name): name for name in pairs.targets.names}
    keys = (
        (name, key) for name in pairs.inputs.names for key in (_IMAGE_MARK.sub("", files.stem(name)), files.stem(name))
    )
    return {name: by_stem[key] for name, key in keys if key in by_stem}


def matched(pairs: Pairs, skip_bad: bool) -> Pairs:
    """With the targets in the order of their images."""
    inputs, targets, are_masks = pairs
    partners = _partners(pairs)
    noun = "mask" if are_masks else "target"
    if lonely := [str(inputs.root / name) for name in inputs.names if name not in partners]:
        finding = f"{counted(len(lonely), 'image')} without a {noun} in {targets.root}: {listing(lonely, 20)}"
        if not (skip_bad and partners):
            raise DataError(f"{finding}\nAdd what is missing, or pass --skip-bad")
        notices.warn(f"skipped {finding}")
    if spare := sorted(set(targets.names) - set(partners.values()), key=files.natural):
        notices.warn(f"{targets.root}: left out {counted(len(spare), noun)} without an image: {listing(spare)}")
    return Pairs(Listing(inputs.root, list(partners)), Listing(targets.root, list(partners.values())), are_masks)
