"""A direction in degrees, for which 359 and 1 lie close together."""

from dataclasses import dataclass

import numpy as np

from netapix.features.metrics import Display, History, Metrics
from netapix.features.target import Target, constant_baseline
from netapix.spec import Spec


@dataclass(frozen=True, kw_only=True)
class Angle(Target):
    kind = "angle"
    answer_spec = Spec.of(1)

    @classmethod
    def from_table(cls, table, columns):
        return super().from_table(table, columns).replace(spec=Spec.of(2))

    def encode(self, degrees):
        radians = np.radians(degrees)
        return np.hstack([np.sin(radians), np.cos(radians)]).astype(np.float32)

    def decode(self, outputs):
        return np.degrees(np.arctan2(outputs[:, :1], outputs[:, 1:])) % 360

    def metrics(self):
        return AngleMetrics()

    def baseline(self, targets, source, autoencoder):
        (mean,) = self.decode(self.encode(targets).mean(axis=0, keepdims=True))
        return constant_baseline("the mean direction", mean)


class AngleMetrics(Metrics):
    main = "angular_error"

    def __init__(self):
        self.displays = {"angular_error": Display("mean angular error", "{:.1f}°".format)}
        self.history = History()

    def update(self, outputs, targets):
        self.history.append(prediction=outputs[:, 0], truth=targets[:, 0])

    def sample_errors(self):
        return abs((self.history["prediction"] - self.history["truth"] + 180) % 360 - 180)

    def compute(self):
        return {"angular_error": float(self.sample_errors().mean())}

    def mistake(self, index):
        return {name: float(self.history[name][index]) for name in ("truth", "prediction")}
