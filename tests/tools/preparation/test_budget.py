import json
import random

import pytest

from data_tools.__main__ import main
from data_tools.preparation.budget import bigscience_budget, clipped_budget
from tests.support import ROOT, tool

PUBLISHED = json.loads((ROOT / "tests/tools/bigscience.json").read_text())["budget"]


@pytest.fixture
def arguments(project):
    path = project.file("sizes.json", json.dumps(PUBLISHED["size_gb"]).encode())
    return ["budget", "--sizes", path, *(f"--{key}={PUBLISHED[key]}" for key in ("total", "alpha", "min", "max"))]


def test_the_bigscience_rule_reproduces_the_sixteen_published_values(arguments, capsys):
    keep = json.loads(tool(*arguments, "--rule=bigscience", "--json"))["keep"]
    assert keep == pytest.approx(PUBLISHED["published_keep_gb"], abs=0.01)
    assert "exceeds --max for: fr" in capsys.readouterr().err


def test_the_bigscience_rule_finishes_on_sizes_in_bytes():
    sizes = {name: size * 1e9 for name, size in PUBLISHED["size_gb"].items()}
    assert sum(bigscience_budget(sizes, 576e9, 0.01, 12e9, 100e9).values()) == pytest.approx(576e9, abs=1)


def test_the_default_rule_on_a_case_worked_by_hand():
    # With c = 2, the roots 1, 3, 10, 20 and 100 give 2 (over its size), 6 (under the floor), 20, 40 and 200 (too much).
    sizes = {"a": 1, "b": 9, "c": 100, "d": 400, "e": 10_000}
    assert clipped_budget(sizes, 119, 0.5, 8, 50) == pytest.approx({"a": 1, "b": 8, "c": 20, "d": 40, "e": 50})


@pytest.mark.parametrize("seed", range(30))
def test_the_default_rule_meets_any_possible_total_in_any_order_and_unit(seed):
    draw = random.Random(seed)
    sizes = {f"l{i}": 10 ** draw.uniform(-1, 4) for i in range(draw.randint(1, 20))}
    alpha, floor, ceiling = draw.choice([0, 0.01, 0.3, 1]), draw.choice([0, 5]), draw.choice([5, 100, 1e9])
    least, most = (sum(min(size, bound) for size in sizes.values()) for bound in (floor, ceiling))
    total = draw.choice([least or most, most, draw.uniform(least, most), draw.uniform(least, most)])
    keep = clipped_budget(sizes, total, alpha, floor, ceiling)
    assert sum(keep.values()) == pytest.approx(total)
    assert all(min(size, floor) - 1e-9 <= keep[name] <= min(size, ceiling) + 1e-9 for name, size in sizes.items())
    free = [
        keep[name] / size**alpha
        for name, size in sizes.items()
        if floor + 1e-6 < keep[name] < min(size, ceiling) - 1e-6
    ]
    assert free == pytest.approx(free[:1] * len(free))
    scaled = {name: size * 1e9 for name, size in reversed(sizes.items())}
    again = clipped_budget(scaled, total * 1e9, alpha, floor * 1e9, ceiling * 1e9)
    assert {name: amount / 1e9 for name, amount in again.items()} == pytest.approx(keep)


@pytest.mark.parametrize("total", [100, 1100])
def test_an_impossible_total_is_refused_with_the_possible_range(arguments, refusal, total):
    # Five languages hold 18.11 in all. The other eleven get 12 at least; at most, nine get 100 and two their 85.69.
    assert "the possible range is 150.11 to 1003.8" in refusal(main, [*arguments, f"--total={total}"])


def test_the_table_ends_with_the_total(arguments):
    assert tool(*arguments).splitlines()[-1].split()[::2] == ["total", "576.00", "100.00%"]
