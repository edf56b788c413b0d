import json
from pathlib import Path

import pytest
from datatrove.utils.dataset import DatatroveFolderDataset
from transformers import AutoTokenizer

from open_llama import load_config
from open_llama.pretrain import main as pretrain
from tests.support import EOS, documents, ids, jsonl, parquet, save_tokenizer, texts_in, tool, zstd
from tests.support.corpora import sentencepiece_folder, with_template


def test_any_file_that_training_reads_gives_the_tokens_that_streaming_gives(corpus, tokenizer):
    texts, project = documents("x", 60), corpus.project
    project.file("x/a.jsonl.zst", zstd(b"\xef\xbb\xbf" + jsonl([*texts[:20], None, " "]) + b"{broken\n"))
    project.file("x/b.parquet", parquet({"text": texts[20:40]}))
    project.file("x/c.TXT", "\r\n".join(texts[40:]).encode())
    project.file("x/d.json", json.dumps([{"title": "spelt out", "content": f"a {EOS} b"}]).encode())
    project.data.update(sources={"x": {"files": "x/*"}}, skip_bad_rows=True)
    corpus.run("tokenize", "corpus.sample=false")

    stored, eos = corpus.tokens("x/train"), tokenizer.eos_token_id
    assert stored[:-1] == [[*ids(tokenizer, text), eos] for text in texts]
    assert (tokenizer.decode(stored[-1][:-1]), stored[-1].count(eos)) == (f"spelt out\na {EOS} b", 1)
    project.data.update(seq_length=sum(map(len, stored)), global_batch_size=1)
    assert sorted(project.preview(1)[0]["shift_labels"]) == sorted(token for ids in stored for token in ids)

    manifest = json.loads((corpus.root / "tokens/x/train/manifest.json").read_text())
    text_bytes = len("".join([*texts, f"spelt out\na {EOS} b"]).encode())
    expected = {"documents": 61, "tokens": sum(map(len, stored)), "text_bytes": text_bytes, "token_size": 2}
    assert {key: manifest[key] for key in expected} == expected
    theirs = DatatroveFolderDataset(str(corpus.root / "tokens/x/train"), seq_len=3)
    assert theirs[0]["input_ids"].tolist() == stored[0][:4]


def test_a_large_vocabulary_takes_four_bytes_and_no_bos_is_stored(corpus, tokenizer_folder):
    tokenizer, texts = with_template(tokenizer_folder, "<s> $A", unused=70_000), documents("x", 9)
    corpus.project.source("x", texts)
    output = corpus.run("tokenize", "corpus.sample=false", "tokenizer=templated")
    assert corpus.tokens("x/train", "<u4") == [[*ids(tokenizer, text), tokenizer.eos_token_id] for text in texts]
    assert "4 bytes, for a vocabulary over 65,536" in output


@pytest.mark.parametrize("kind", ["mt5", "llama"])
def test_sentencepiece_folders_fit_the_original_tokenizer_and_the_copy(corpus, kind):
    reference, texts = sentencepiece_folder(corpus.project.folder / kind, kind), documents("sp", 9)
    corpus.project.source("x", texts)
    corpus.run("tokenize", "corpus.sample=false", f"tokenizer={kind}")
    assert corpus.tokens("x/train") == [[*reference.encode(text), reference.eos_id()] for text in texts]
    assert tool("preview", "data/run.yaml", "--jsonl") == tool(
        "preview", "data/run.yaml", "--jsonl", f"tokenizer={kind}"
    )


@pytest.mark.parametrize("language_tokens", [False, True])
def test_the_written_config_trains_with_the_rows_and_scores_of_the_text(bilingual, tokenizer, language_tokens):
    project = bilingual.project
    project.data["language_tokens"] = language_tokens
    bilingual.run("prepare")
    assert load_config("data/run.yaml").training["max_steps"] == sum(
        len(ids) for name in ("en", "om") for ids in bilingual.tokens(f"{name}/train")
    ) // (8 * 32)
    preview = ["preview", "data/run.yaml", "--jsonl", "--steps", 60]
    rows = tool(*preview).splitlines()
    as_text = tool(*preview, "data.sources.om={files: data/sample/om/train/*.zst}").splitlines()
    assert len(rows) == len(as_text) and all(map(str.__eq__, rows, as_text))
    assert {row["input_ids"][0] >= len(tokenizer) for row in map(json.loads, rows)} == {language_tokens}

    pretrain(["data/run.yaml", "training.max_steps=2", "training.output_dir=out"])
    from_tokens = project.metrics("eval_loss")[-1]
    from_text = {key: value for key, value in project.evaluate().items() if key.startswith("eval_")}
    assert len(from_text) > 9
    assert from_text == pytest.approx({key: from_tokens[key] for key in from_text}, abs=1e-6)


def test_a_holdout_of_our_own_folder_has_the_bits_per_byte_of_its_text(corpus):
    texts, project = documents("x", 50), corpus.project
    project.source("x", texts[:48], texts[48:])
    corpus.run("tokenize", "corpus.sample=false")
    project.train("training.max_steps=1", "data.sources.x={tokens: data/tokens/x/train, validation: {holdout: 0.1}}")
    of_text = project.evaluate("data.validation={holdout: 0.1}")["eval_x_bpb"]
    assert of_text == pytest.approx(project.metrics("eval_loss")[-1]["eval_x_bpb"], abs=1e-6)


def test_a_tokenizer_is_trained_on_the_sample_once(bilingual, refusal):
    from transformers import AutoTokenizer

    bilingual.project.config["tokenizer"] = {"train": {"vocab_size": 300}}
    bilingual.run("prepare")
    tokenizer = AutoTokenizer.from_pretrained("data/tokenizer")
    assert len(tokenizer) == 300
    rows = [{"shift_labels": ids} for ids in bilingual.tokens("om/train")]
    assert texts_in(rows, tokenizer) == bilingual.texts("sample/om/train")
    before = bilingual.files()
    bilingual.run("prepare")
    assert "another tokenizer" in refusal(bilingual.run, "prepare", "tokenizer.train.vocab_size=301")
    assert bilingual.files() == before


def test_training_refuses_our_folder_with_another_tokenizer_or_a_missing_part(bilingual, tokenizer_folder, refusal):
    bilingual.run("prepare")
    other = save_tokenizer(bilingual.project.folder / "other", documents("other words", 30))
    assert "tokens/en/train was made with another tokenizer" in refusal(
        pretrain, ["data/run.yaml", f"tokenizer={other}"]
    )
    spec = json.loads((tokenizer_folder / "tokenizer.json").read_text())
    (other / "tokenizer.json").write_text(json.dumps(spec | {"normalizer": {"type": "Lowercase"}}))
    assert "another tokenizer" in refusal(tool, "preview", "data/run.yaml", f"tokenizer={other}")

    for path in Path("data/tokens/om/train").glob("00000.*"):
        path.unlink()
    assert "om/train/00000.ds is in the folder's manifest" in refusal(tool, "preview", "data/run.yaml")
    Path("data/tokens/en/train/manifest.json").unlink()
    assert "tokens/en/train is unfinished" in refusal(tool, "preview", "data/run.yaml")


def test_an_edited_run_config_is_kept_and_an_unedited_one_follows_the_corpus(bilingual, refusal):
    bilingual.run("prepare")
    bilingual.run("prepare", "data.seq_length=64", "training.hub_token=hf_secret")
    assert load_config("data/run.yaml").data.seq_length == 64
    assert not [path for path in bilingual.root.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()]
    Path("data/run.yaml").write_text(Path("data/run.yaml").read_text().replace("seq_length: 64", "seq_length: 16"))
    bilingual.run("prepare")
    assert load_config("data/run.yaml").data.seq_length == 16
    assert "is for `open-llama prepare`" in refusal(pretrain, [bilingual.path])


def test_stats_and_verify(bilingual, tokenizer, refusal):
    bilingual.run("prepare")
    texts, folder = bilingual.texts("sample/om/train"), Path("data/tokens/om/train")
    tokens, text_bytes = sum(len(ids(tokenizer, text)) + 1 for text in texts), len("".join(texts).encode())
    figures = json.loads(tool("stats", "data", "--json"))[str(folder)]
    assert (figures["documents"], figures["tokens"], figures["text_bytes"]) == (len(texts), tokens, text_bytes)
    assert figures["bytes_per_token"] == text_bytes / tokens
    assert figures["disk_bytes"] == sum(path.stat().st_size for path in folder.iterdir())
    assert f"ids take {2 * tokens:,} bytes" in tool("stats", folder)
    assert bilingual.run("verify").count("ok  ") == 8

    for path in (folder / "00000.ds", Path("data/sample/en/train/00001.jsonl.zst")):
        path.write_bytes(path.read_bytes()[::-1])
    error = refusal(tool, "verify", "data")
    assert "om/train/00000.ds is damaged" in error
    assert "en/train/00001.jsonl.zst is damaged" in error


def test_stats_and_verify_of_a_foreign_folder(project, tokenizer_folder, refusal):
    from tests.support.corpora import datatrove

    datatrove("fr", tokenizer_folder, documents("fr", 5), [])
    figures = json.loads(tool("stats", "fr", "--json"))["fr"]
    assert (figures["documents"], figures["text_bytes"]) == (5, None)
    assert "indexes and ids" in tool("verify", "fr", "--tokenizer", tokenizer_folder)
    index = Path("fr/00000_unshuffled.ds.index")
    index.write_bytes(index.read_bytes()[8:16] + index.read_bytes()[:8] + index.read_bytes()[16:])
    assert "out of order" in refusal(tool, "verify", "fr")


@pytest.mark.slow
def test_a_rehearsal_takes_half_of_two_languages_and_leaves_the_corpus_alone(bilingual):
    bilingual.project.source("big", documents("big", 20))
    bilingual.project.data["mixture"] = {"weights": {"big": 1}}
    bilingual.section["budget"] = {"total": "9TB", "alpha": 1, "sizes": {"big": "9TB", "en": "2TB", "om": "1TB"}}
    bilingual.run("prepare", "--rehearse")
    assert [path.name for path in bilingual.root.iterdir()] == ["rehearsal"]
    assert 100 < len(bilingual.texts("rehearsal/sample/en/train")) < 140
    pretrain(["data/rehearsal/run.yaml", "training.max_steps=1"])
    assert {"eval_en_bpb", "eval_om_bpb"} < bilingual.project.metrics("eval_loss", "data/rehearsal/run")[0].keys()


def test_workers_tokenize_sources_that_were_measured_to_train_the_tokenizer(corpus):
    texts = {name: documents(name, 40) for name in ("en", "om")}
    for name, own in texts.items():
        corpus.project.source(name, own[:20], own[20:])
    corpus.section["jobs"] = {"tasks": 2}
    corpus.run("prepare", "corpus.sample=false", "tokenizer={train: {vocab_size: 300}}")
    trained = AutoTokenizer.from_pretrained(load_config("data/run.yaml").tokenizer)
    assert trained.batch_decode(corpus.tokens("om/train"), skip_special_tokens=True) == texts["om"]


@pytest.mark.parametrize("packing", ["pad", "window"])
def test_the_written_config_keeps_the_packing_and_trains_one_epoch(corpus, tokenizer, packing):
    texts, project = documents("x", 50), corpus.project
    project.source("x", texts)
    project.data.update(packing=packing, global_batch_size=1)
    project.training.pop("max_steps", None)
    corpus.run("tokenize", "corpus.sample=false")
    tokens = sum(min(len(ids(tokenizer, text)) + 1, 32) for text in texts)
    assert load_config("data/run.yaml").training["max_steps"] == (50 if packing == "pad" else tokens // 32)
    assert tool("preview", "data/run.yaml", "--jsonl") == tool("preview", project.path, "corpus=null", "--jsonl")
