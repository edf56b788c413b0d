"""Which names a task or a sample may give as its language."""

import json

import pytest

from open_llama import UserError, load_config
from open_llama.evaluation.task_languages import check_asked_languages


def check(name, trained, model=None, **data):
    sources = {f"web.{each}": {"files": "x", "lang": each} for each in trained.split()}
    tasks = {"quiz": {"files": "x", "lang": name}}
    check_asked_languages(load_config({"model": model, "data": {"sources": sources, **data}, "tasks": tasks}))


@pytest.mark.parametrize(
    ("name", "languages", "meant"),
    [
        *(
            (name, "en ru fr", "fr")
            for name in ("frr", "rf", "FR", "fe", "f", "fr ", "french", "fra", "fr-FR", "web.fr")
        ),
        ("es", "est_Latn spa_Latn", "spa_Latn"),
        ("sw", "eng_Latn swh_Latn", "swh_Latn"),
        ("shw_Latn", "eng_Latn swh_Latn", "swh_Latn"),
        ("khm_Khrm", "eng_Latn khm_Khmr", "khm_Khmr"),
        ("zh_hant", "zh_Hans zh_Hant", "zh_Hant"),
        ("englsh", "khmer english", "english"),
        ("zh", "eng_Latn cmn_Hani", "cmn_Hani"),
        ("xyz", "km", "km"),
        ("cdoe", "chat code", "code"),
    ],
)
def test_a_typo_or_another_spelling_is_refused_with_the_name_that_was_meant(name, languages, meant):
    with pytest.raises(UserError, match=rf"tasks.quiz.lang: .*did you mean {meant}\?"):
        check(name, languages)


@pytest.mark.parametrize(
    ("name", "languages"),
    [
        *(("en", "km"), ("en", "ne"), ("es", "en"), ("es", "est_Latn"), ("pt-BR", "en"), ("yue", "en km")),
        *(("eng_Latn", "khm_Khmr"), ("hin_Deva", "fin_Latn sin_Sinh"), ("zh_Hant", "zh_Hans"), ("code", "code")),
    ],
)
def test_a_language_that_the_run_does_not_train_can_be_watched(name, languages):
    check(name, languages)


def test_any_name_will_do_that_the_config_lists_or_the_model_was_trained_on(tmp_path):
    check("frr", "fr", languages=["fr", "frr"])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "open_llama_languages": ["frr"]}))
    check("frr", "fr", model=tmp_path)
