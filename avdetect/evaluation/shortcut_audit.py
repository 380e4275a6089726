"""The shortcut audit: how well each file property separates the classes, with no model."""

import pandas as pd

from avdetect.evaluation import metrics
from avdetect.evaluation.metrics import Estimate

SUSPECT_AUROC = 0.75


def audit_properties(task: pd.DataFrame, properties: pd.DataFrame) -> dict[str, dict[str, float | Estimate]]:
    """Return each property's `auroc` on the task's clips, in the direction that is higher, in descending order.

    A property is `suspect` if it reaches `SUSPECT_AUROC` or the model's AUROC, unless its interval includes 0.5.
    """
    fake = task["fake"].to_numpy()
    if not metrics.has_both_classes(fake):
        return {}
    suspect_threshold = min(SUSPECT_AUROC, metrics.compute_auroc(fake, task["logit"].to_numpy()))
    estimates = {}
    for name, column in properties.loc[task.index].items():
        if pd.api.types.is_numeric_dtype(column):
            values = column.fillna(-1).to_numpy(float)  # the absence of a property can also reveal the label
        else:
            values = task["fake"].groupby(column.fillna("")).transform("mean").to_numpy(float)
        if metrics.compute_auroc(fake, values) < 0.5:
            values = -values
        estimates[str(name)] = metrics.estimate_auroc(fake, values, task["family"].to_numpy())
    audit: dict[str, dict[str, float | Estimate]] = {}
    for name, auroc in sorted(estimates.items(), key=lambda item: -item[1].value):
        is_significant = auroc.value > 0.5 and not auroc.low <= 0.5  # `low` is NaN if there is no interval
        audit[name] = {"auroc": auroc, "suspect": is_significant and auroc.value >= suspect_threshold}
    return audit
