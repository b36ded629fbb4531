"""The precision that `init` writes: the quickest that costs no accuracy. `docs/precision.md` has the figures."""

from collections.abc import Sequence

from netapix.features.target import Target

# On these, int8 was measured to leave the validation loss as it is. On ResNet50 it moves the features by a sixth.
INT8_STARTS = {
    "facebook/dinov2-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


def precision_keys(frozen_starts: Sequence[str], target: Target, has_large_trained_layers: bool = False) -> list[str]:
    """The key for a network on these frozen pretrained models, if there are any.

    Any large layers that are trained would answer at the same precision, and int8 has not been measured on those.
    """
    if not frozen_starts:
        return []
    is_categorical = bool(target.names)  # a number may need more digits than int8 leaves
    if is_categorical and INT8_STARTS.issuperset(frozen_starts) and not has_large_trained_layers:
        return ["precision=int8  # quick, and as accurate with this start; `int16` stays closer to float32's answers"]
    return ["precision=int16  # quicker than float32, with nearly the same answers"]
