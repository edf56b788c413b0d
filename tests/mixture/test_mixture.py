import random
from collections import Counter

import numpy as np
import pytest

from open_llama.config.schema import Data
from open_llama.mixture.policies import Size, ignored_keys
from open_llama.mixture.schedule import Schedule

SIZES = {"en": Size(6400, 6400, 640, 1), "fr_web": Size(300, 300, 30, 2), "fr_books": Size(100, 100, 10, 5)}


def data(mixture, weights=(None, None, None)):
    sources = {name: {"files": "x", "lang": name[:2], "weight": w} for name, w in zip(SIZES, weights, strict=True)}
    return Data(sources=sources, mixture=mixture)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (data({}), [64 / 68, 3 / 68, 1 / 68]),
        (data({}, weights=(1, 0, 3)), [0.25, 0, 0.75]),
        (data({"policy": "shards"}), [1 / 8, 2 / 8, 5 / 8]),
        (data({"policy": "alpha", "alpha": 0.5}), [0.8, 0.15, 0.05]),  # the roots of 6400 and 400 are 80 and 20
        (data({"policy": "alpha", "alpha": 0}), [0.5, 0.375, 0.125]),
        (data({"weights": {"en": 1, "fr": 4}}), [0.2, 0.6, 0.2]),
        (data({"policy": "unimax", "max_epochs": 2}), [0.8, 0.15, 0.05]),  # French stops at 80 of the 400 rows
        (data({"policy": "unimax", "max_epochs": 9}), [0.5, 0.375, 0.125]),
        (data({"weights": {"fr": 1}}), [0, 0.75, 0.25]),
    ],
)
def test_a_policy_gives_the_shares_of_its_definition(config, expected):
    assert list(config.configured_stages[0].shares(SIZES, rows=400).values()) == pytest.approx(expected)


def test_a_key_that_the_policy_does_not_read_is_reported():
    assert ignored_keys(data({"policy": "shards", "alpha": 1}, (1, 1, 1)).configured_stages) == ["data.mixture.alpha"]


@pytest.mark.parametrize("seed", range(20))
def test_every_source_stays_within_a_few_rows_of_its_share_at_every_step(seed):
    draw = random.Random(seed)
    weights = np.array([1, *(draw.choice([0, 0.01, 1, 10]) * draw.random() for _ in range(draw.randint(0, 30)))])
    shares, batch = weights / weights.sum(), draw.choice([1, 3, 8, 64, 250])
    schedule, rows = Schedule(shares, batch), np.zeros(len(shares))
    for step in range(1000):
        rows += np.bincount(schedule.sources(step), minlength=len(shares))
        assert np.abs(rows - shares * batch * (step + 1)).max() < 5
    assert not rows[shares == 0].any()


def test_a_small_source_visits_every_lane_about_equally():
    schedule = Schedule([0.98, 0.02], 64)
    lanes = Counter(slot % 8 for step in range(4000) for slot, source in enumerate(schedule.sources(step)) if source)
    assert [lanes[lane] for lane in range(8)] == pytest.approx([640] * 8, abs=20)
