"""A source's size in tokens and rows, from its survey."""

from open_llama.config.schema import Packing
from open_llama.corpus.encoder import Encoder
from open_llama.corpus.survey import Survey
from open_llama.mixture.size import Size


def measured_size(survey: Survey, encoder: Encoder, packing: Packing, length: int) -> Size:
    lengths = [len(ids) + 1 for ids in encoder.each(survey.sample)]
    sample_bytes = sum(len(text.encode()) for text in survey.sample)
    tokens = pass_tokens = (sum(lengths) - len(lengths)) * survey.text_bytes / sample_bytes + survey.documents
    if packing != "concat":
        pass_tokens = sum(min(n, length) for n in lengths) * survey.documents / len(lengths)
    rows = survey.documents if packing == "pad" else pass_tokens / length
    return Size(tokens, pass_tokens, rows, len(survey.texts.shards), estimated=not survey.complete)
