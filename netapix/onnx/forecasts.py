"""The ONNX nodes that scale a series by its own history, and that decode its forecast as `Forecast` does."""

import numpy as np
import onnx

from netapix.features.scaling import SampleScaling
from netapix.features.series import quantiles
from netapix.features.series.forecast import Forecast
from netapix.onnx.ops import GraphWriter, int_array


def write_sample_scaling(writer: GraphWriter, x: str, scaling: SampleScaling, size: int) -> str:
    """`SampleScaling.transform` of the samples `x`, which have `size` values."""
    values, centres, scales = (
        writer.node("Gather", x, int_array(list(indices)), axis=1)
        for indices in (scaling.indices, scaling.centres, scaling.scales)
    )
    scaled = writer.node("Div", writer.node("Sub", values, centres), scales)
    sources = np.arange(size)
    sources[list(scaling.indices)] = size + np.arange(len(scaling.indices))
    return writer.node("Gather", writer.node("Concat", x, scaled, axis=1), int_array(sources.tolist()), axis=1)


def write_forecast(
    writer: GraphWriter, y: str, x: str, target: Forecast, with_quantiles: bool
) -> tuple[str, str | None]:
    """Decode the network's output `y` for the samples `x`.

    It returns the forecast as [sample, value], and any quantiles as [sample, level, value].
    """
    column_count = len(target.columns)
    by_step = writer.node("Reshape", y, int_array([0, target.horizon, -1, column_count]))
    forecast = writer.node("Gather", by_step, int_array([0]), axis=2)
    if target.shrinkage:
        forecast = writer.node("Mul", forecast, np.array(target.shrinkage, np.float32))
    offsets = _write_offsets(writer, by_step, target) if with_quantiles else []
    lines = [forecast, *(writer.node("Add", forecast, offset) for offset in offsets)]

    element_type = onnx.helper.np_dtype_to_tensor_dtype(target.dtype)
    if target.sample_scaling:
        x = writer.node("Cast", x, to=element_type)
        shape = int_array([0, target.horizon, 1, column_count])
        centre, scale = (
            writer.node("Reshape", writer.node("Gather", x, int_array(list(indices)), axis=1), shape)
            for indices in (target.sample_scaling.centres, target.sample_scaling.scales)
        )
    else:
        centre, scale = (writer.name_of(values.astype(target.dtype)) for values in target.units({}))
    decoded = []
    for line, threshold in zip(lines, target.zero_thresholds.astype(target.dtype), strict=False):
        line = writer.node("Cast", line, to=element_type)
        line = writer.node("Add", writer.node("Mul", line, scale), centre)
        line = writer.node("Where", writer.node("Less", line, threshold), np.zeros((), target.dtype), line)
        decoded.append(writer.node("Reshape", line, int_array([0, 1, -1])))
    bounds = writer.node("Concat", *decoded[1:], axis=1) if with_quantiles else None
    return writer.node("Reshape", decoded[0], int_array([0, -1])), bounds


def _write_offsets(writer: GraphWriter, by_step: str, target: Forecast) -> list[str]:
    """Each quantile's calibrated distance from the forecast, without crossing."""
    limits = np.array(-quantiles.MAX_LOG_WIDTH, np.float32), np.array(quantiles.MAX_LOG_WIDTH, np.float32)
    multipliers = (quantiles.normal_scores(target.levels) * target.width_factors).astype(np.float32)
    offsets = []
    for index, multiplier in enumerate(multipliers):
        log_width = writer.node("Gather", by_step, int_array([1 + index]), axis=2)
        offsets.append(writer.node("Mul", writer.node("Exp", writer.node("Clip", log_width, *limits)), multiplier))
    for index, inner in quantiles.inner_levels(target.levels):
        offsets[index] = writer.node("Max" if target.levels[index] > 0.5 else "Min", offsets[index], offsets[inner])
    return offsets
