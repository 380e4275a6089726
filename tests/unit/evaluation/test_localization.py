"""Segment proposals, and their AP and AR."""

import numpy as np
import pytest

from avdetect.evaluation.localization import (
    compute_average_precision,
    compute_average_recall,
    parse_segments,
    propose_segments,
)

# A worked example. Three clips hold three true segments, and the six proposals rank as follows.
#
#   score  clip  proposal  IoU    at 0.5               at 0.75    at 0.95
#   0.9    a     1-2       1      hit                  hit        hit
#   0.8    c     0-1       0      miss: c is real      miss       miss
#   0.7    a     1-2.25    0.8    miss: duplicate      miss       miss
#   0.6    b     0-3       2/3    hit                  miss       miss
#   0.5    a     5-7.5     0.8    hit                  hit        miss
#   0.4    b     4-5       0      miss                 miss       miss
TRUTHS = [parse_segments(spans) for spans in ("1-2 5-7", "0-2", "")]
PROPOSALS = [
    np.array([[1, 2, 0.9], [1, 2.25, 0.7], [5, 7.5, 0.5]]),
    np.array([[0, 3, 0.6], [4, 5, 0.4]]),
    np.array([[0, 1, 0.8]]),
]


@pytest.mark.parametrize(
    ("iou", "expected"),
    [
        (0.5, (1 + 3 / 5 + 3 / 5) / 3),  # the second hit's precision, 2/4, is interpolated to the third's
        (0.75, (1 + 2 / 5) / 3),
        (0.95, 1 / 3),
    ],
)
def test_ap_matches_worked_example(iou, expected):
    assert compute_average_precision(PROPOSALS, TRUTHS, iou) == pytest.approx(expected)


def test_ar_matches_worked_example():
    # Of the ten thresholds from 0.5 to 0.95, an IoU of 1 is above all, 0.8 above six, and 2/3 above four.
    assert compute_average_recall(PROPOSALS, TRUTHS, 10) == pytest.approx((10 + 6 + 4) / 30)
    assert compute_average_recall(PROPOSALS, TRUTHS, 1) == pytest.approx((10 + 0 + 4) / 30)


def test_overlapping_spans_are_merged():
    assert parse_segments("1-2 4-5 1-2 1.5-3").tolist() == [[1, 3], [4, 5]]


def test_proposals_rank_by_prominence_and_stop_at_gaps():
    windows = np.array([[0, 1, 0.1], [1, 2, 0.8], [2, 3, 0.9], [3, 4, 0.2], [6, 7, 0.5], [7, 8, 0.5]])
    segments = {(start, end): score for start, end, score in propose_segments(windows).tolist()}
    assert segments == pytest.approx({(1, 3): 0.6, (6, 8): 0.5, (2, 3): 0.1, (1, 4): 0.1, (0, 4): 0.1})
    assert list(segments)[:2] == [(1, 3), (6, 8)]
