import pytest

from open_llama import UserError
from tests.support import documents, texts_in


def scored(data, tokenizer, code=0):
    return {tokenizer.decode(row["shift_labels"]) for row in data.validation if row["lang_code"] == code}


@pytest.fixture
def whole(project):
    """Every document fits in one validation window."""
    project.data.update(seq_length=256, packing="pad")
    return project


def test_a_holdout_and_training_split_the_source_and_share_no_copy(whole, tokenizer):
    texts = documents("x", 300)
    whole.source("x", texts, texts[::-1], validation=None)
    whole.data["validation"] = {"holdout": 0.2}
    held, trained = scored(whole.resolve(), tokenizer), set(texts_in(whole.preview(80), tokenizer))
    assert held == set(texts) - trained
    assert len(held) == pytest.approx(60, abs=20)


def test_a_holdout_depends_on_neither_the_seed_nor_the_files(whole, tokenizer):
    texts = documents("x", 100)
    whole.data["validation"] = {"holdout": 0.2}
    whole.source("x", texts)
    before = scored(whole.resolve(), tokenizer)
    whole.source("x", texts[60:], texts[:60])
    assert before and before == scored(whole.resolve("training.seed=7"), tokenizer)


def test_a_copy_of_a_held_out_document_in_another_source_is_not_trained_on(whole, tokenizer):
    texts = documents("x", 100)
    whole.source("x", texts)
    whole.source("mirror", texts)
    whole.data["sources"]["x"]["validation"] = {"holdout": 0.3}
    rows = [row for row in whole.preview(40) if row["source"] == "mirror"]
    assert set(texts_in(rows, tokenizer)) == set(texts) - scored(whole.resolve(), tokenizer) != set(texts)


def test_the_cap_is_per_language_and_draws_on_all_its_sources(whole, tokenizer):
    web, books, english = (documents(name, 9) for name in ("web", "books", "english"))
    whole.source("web", ["a"], validation=web, lang="fr")
    whole.source("books", ["b"], validation=books, lang="fr")
    whole.source("en", ["c"], validation=english)
    data = whole.resolve("data.max_validation_documents=4")
    assert scored(data, tokenizer, 0) == {*web[:2], *books[:2]}
    assert scored(data, tokenizer, 1) == set(english[:4])


def test_nothing_is_withheld_unasked_and_the_language_is_named(whole, project, tokenizer, caplog):
    texts = documents("x", 50)
    project.source("en", ["text"], validation=["other"])
    project.source("km", texts)
    rows = [row for row in project.preview(40) if row["lang"] == "km"]
    assert set(texts_in(rows, tokenizer)) == set(texts)
    assert "no scores, for: km" in caplog.text


def test_validation_files_without_documents_are_refused(project):
    project.source("en", ["text"], validation=[" "])
    with pytest.raises(UserError, match=r"data\.sources\.en\.validation"):
        project.resolve()
