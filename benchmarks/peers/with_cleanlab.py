"""cleanlab's label-issue detection, from predicted probabilities or from features."""

from collections.abc import Callable

import numpy as np
from cleanlab import Datalab
from cleanlab.filter import find_label_issues

PACKAGES = ("cleanlab",)


def prepare_from_probabilities(labels: np.ndarray, values: np.ndarray) -> Callable[[], np.ndarray]:
    return lambda: np.flatnonzero(find_label_issues(labels, values, n_jobs=1))


def prepare_from_features(labels: np.ndarray, values: np.ndarray) -> Callable[[], np.ndarray]:
    def run() -> np.ndarray:
        datalab = Datalab({"label": labels}, label_name="label", verbosity=0)
        datalab.find_issues(features=values, issue_types={"label": {}})
        return np.flatnonzero(datalab.get_issues("label")["is_label_issue"])

    return run
