"""An evaluation's figures as tables of text, for the terminal and the report alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from netapix.errors import counted
from netapix.evaluation.evaluate import Evaluation
from netapix.features.labels import Labels


def value_in_words(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(value_in_words, value)) or "none"
    if isinstance(value, float):  # millions are written out
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.6g}"
    return str(value)


_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "accuracy": ("accuracy", "{:.2%}".format),
    "f1": ("F1", "{:.4f}".format),
    "auc": ("AUC", "{:.4f}".format),
    "mean_iou": ("mean IoU, without the background", "{:.4f}".format),
    "pixel_accuracy": ("pixels right", "{:.2%}".format),
    "psnr": ("PSNR", "{:.2f} dB".format),
    "mae": ("mean error", value_in_words),
    "rmse": ("root mean square error", value_in_words),
    "r2": ("R²", "{:.4f}".format),
}
_BY_CLASS = {
    "support": ("samples", "{:,}".format),
    "precision": ("precision", "{:.1%}".format),
    "recall": ("recall", "{:.1%}".format),
    "f1_by_class": ("F1", "{:.3f}".format),
    "pixels": ("pixels", "{:,}".format),
    "iou": ("IoU", "{:.4f}".format),
    "dice": ("Dice", "{:.4f}".format),
}


class Listed(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header


def _shown(form: Callable[[float], str], value: float | None) -> str:
    return "-" if value is None else form(value)


def tables_of(evaluation: Evaluation) -> Iterator[Listed]:
    figures, baseline = evaluation.figures, evaluation.figures["baseline"]
    rows = [["", "the model", "95% interval", baseline["answer"]], ["samples", f"{figures['samples']:,}", "", ""]]
    rows.append([f"loss ({evaluation.model.loss.kind})", f"{figures['loss']:.6f}", "", ""])
    for name, (title, form) in _FIGURES.items():
        if figures.get(name) is not None:
            title = "all labels right" if name == "accuracy" and isinstance(evaluation.target, Labels) else title
            ends = " to ".join(map(form, figures["interval"].get(name, ())))
            rows.append([title, form(figures[name]), ends, _shown(form, baseline[name])])
    for name, error in figures.get("mae_by_column", {}).items():
        trivial = baseline["mae_by_column"][name]
        rows.append([f"mean error of {name}", value_in_words(error), "", value_in_words(trivial)])
    yield Listed("Figures", rows)
    if "classes" in figures:
        noun = "label" if isinstance(evaluation.target, Labels) else "class"
        names = [name for name in _BY_CLASS if name in figures]
        rows = [
            [
                own,
                *(
                    "-"
                    if name == "recall" and not figures["support"][place]
                    else _shown(_BY_CLASS[name][1], figures[name][place])
                    for name in names
                ),
            ]
            for place, own in enumerate(figures["classes"])
        ]
        yield Listed(f"By {noun}", [[noun, *(_BY_CLASS[name][0] for name in names)], *rows])
    if "thresholds" in figures:
        names = ["precision", "recall", "f1", "accuracy"]
        rows = [[f"{own['threshold']:.0%}", *(f"{own[name]:.1%}" for name in names)] for own in figures["thresholds"]]
        header = ["from", "precision", "recall", "F1", "accuracy"]
        yield Listed(f"Saying '{figures['classes'][1]}' from another probability on", [header, *rows])


def mistake_in_words(mistake: Mapping[str, Any]) -> str:
    if "psnr" in mistake:
        return f"PSNR {mistake['psnr']:.2f} dB"
    if "mean_iou" in mistake:
        return f"IoU {mistake['mean_iou']:.2f}, with {counted(mistake['wrong_pixels'], 'wrong pixel')}"
    sure = f" ({mistake['probability']:.1%})" if "probability" in mistake else ""
    return f"said {value_in_words(mistake['prediction'])}{sure}, but it is {value_in_words(mistake['truth'])}"
