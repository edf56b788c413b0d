"""The commands, flags, config keys, recipes and functions of commit 9ade557 all still work."""

import inspect
import pkgutil
import re
import shlex

import pytest

from tests.released import observations as seen
from tests.released.stored import FIXTURES, INTERFACE, assert_holds, without_order


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_a_command_keeps_its_flags_and_requires_no_new_one(command, capsys, monkeypatch):
    from data_tools.__main__ import main

    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit) as exit:
        main([*command.split(), "--help"])
    assert exit.value.code == 0
    usage, _, body = capsys.readouterr().out.partition("\n\n")
    entries = [" ".join(entry.split()) for entry in re.findall(r"^  -.*(?:\n {3,}.*)*", body, re.MULTILINE)]
    by_flag = {flag: entry for entry in entries for flag in re.findall(r"(?:^|, )(--[\w-]+)", entry)}
    arguments = INTERFACE["commands"][command]
    for argument in arguments:
        for flag in argument["flags"]:
            assert flag in by_flag
            assert set(argument["choices"] or ()) <= set(re.findall(r"\w+", by_flag[flag]))
            assert ("...]" in by_flag[flag]) or argument["nargs"] != "+"
            if argument["default_in_help"] and argument["default"] is not None:
                assert re.search(rf"default: {argument['default']}\b", by_flag[flag].replace(",", ""))
    while re.search(r"\[[^\[\]]*\]", usage):
        usage = re.sub(r"\[[^\[\]]*\]", "", usage)
    required = {flag for argument in arguments if argument["required"] for flag in argument["flags"]}
    assert set(re.findall(r"--[\w-]+", usage)) <= required


@pytest.mark.parametrize("line", INTERFACE["prints"])
def test_a_command_prints_the_same_json(line, moved):
    now, released = seen.printed(*shlex.split(line)), INTERFACE["prints"][line]
    if line.startswith("preview"):
        now, released = without_order(now), without_order(released)
    assert_holds(now, released)


@pytest.mark.parametrize("line", INTERFACE["writes"])
def test_a_command_writes_files_of_the_same_names(line, moved):
    assert set(seen.written(*shlex.split(line))) >= set(INTERFACE["writes"][line])


def test_every_config_key_is_accepted_and_gives_the_same_plan_or_budget(moved):
    """The examples set each of `config_keys`, to each of its choices."""
    for line, released in INTERFACE["config_examples"].items():
        if "{tokens: corpus/tokens/fr/train}" in line:  # an epoch had the 400 of its 413 tokens that filled rows
            released = released | {"epochs": released["epochs"] | {"fr": released["tokens"]["fr"] / 413}}
        assert_holds(seen.printed(*shlex.split(line)), released, line)


def test_a_run_that_names_a_rate_fills_in_the_same_defaults(moved):
    """Without a rate, a new run gets today's optimizer. A stored one keeps its own: see test_folders.py."""
    assert_holds(seen.filled_in("least.yaml", "training.learning_rate=3e-4"), INTERFACE["filled_in"])


@pytest.mark.parametrize("name", INTERFACE["recipes"])
def test_a_copy_of_a_shipped_recipe_gives_the_same_mixture(name, moved):
    recipe = INTERFACE["recipes"][name]
    output = seen.printed(recipe["command"], FIXTURES / "recipes" / name, *recipe["overrides"], "--json")
    if "unimax" in name:  # its stage broke the cap, which the changelog tells of
        assert max(output["epochs"].values()) == pytest.approx(2)
        assert output["shares"].keys() == recipe["prints"]["shares"].keys()
    else:
        assert_holds(output, recipe["prints"])


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_a_public_function_keeps_its_parameters_and_requires_no_new_one(name):
    now, released = (
        list(inspect.signature(pkgutil.resolve_name(name)).parameters.values()),
        INTERFACE["functions"][name],
    )
    assert [(each.name, each.kind.name, each.default) for each in now[: len(released)]] == [
        (each["name"], each["kind"], each.get("default", inspect.Parameter.empty)) for each in released
    ]
    assert all(each.default is not each.empty for each in now[len(released) :])


@pytest.mark.parametrize("case", INTERFACE["datasets"], ids=["pad", "window", "raw"])
def test_construct_dataset_gives_as_many_rows_of_the_same_shape(case, moved):
    def shape(result):
        rows = [*result["first"], result["last"]]
        return result["count"], [
            {key: type(value) if case["raw"] else len(value) for key, value in row.items()} for row in rows
        ]

    assert shape(seen.constructed(case["config"], case["raw"])) == shape(case["rows"])


def test_a_bad_dataset_config_raises_a_user_error_that_the_same_handlers_catch(moved):
    from open_llama import UserError

    with pytest.raises(UserError):
        seen.constructed(INTERFACE["datasets"][0]["config"] | {"mode": "instruct"}, raw=False)
    assert {base.__name__ for base in UserError.__mro__} >= set(INTERFACE["user_error_bases"])


@pytest.mark.parametrize("name", ["open_llama.pretrain.main", "open_llama.evaluate.main"])
def test_a_mistake_in_a_config_still_exits_with_status_2(name, moved, refusal):
    assert "error: " in refusal(pkgutil.resolve_name(name), ["text.yaml", "data.seq_lenght=8"])
