"""The languages in the header of a model card."""

import pytest
from huggingface_hub import ModelCard

from tests.support import documents, tool

# A source's name and its `lang`. `law` is the code of Lauje, `my` that of Burmese, and `new` that of Newari.
SOURCES = dict.fromkeys(("web", "law", "my_books", "und", "en_web", "no", "ceb", "swh_Latn", "pt-BR", "zh_Hans"))
SOURCES |= {"news": "new", "wiki": "ca-valencia", "code": "py", "more": "pt-PT"}
CODES = ["no", "ceb", "swh", "pt", "zh", "new", "ca"]


def test_the_cards_of_a_run_an_export_and_a_merge_list_only_real_codes(project):
    for name, lang in SOURCES.items():
        project.source(name, documents(name, 5), lang=lang)
    project.train("training.max_steps=2", "training.save_steps=1")
    tool("export", "out/checkpoint-1", "--output=exported")
    tool("merge", "out/checkpoint-1", "out", "--output=merged")
    for folder in ("out", "out/checkpoint-1", "exported", "merged"):
        assert ModelCard.load(f"{folder}/README.md").data.language == CODES


@pytest.mark.slow
def test_a_card_without_a_real_code_lists_no_language(project):
    project.source("web", documents("web", 20))
    project.train("training.max_steps=1")
    assert "language" not in ModelCard.load("out/README.md").data.to_dict()
