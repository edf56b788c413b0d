"""A source's size in tokens and rows, from its survey or its token files."""

import logging

from open_llama.config.schema import Packing
from open_llama.corpus.encoder import Encoder
from open_llama.corpus.survey import Survey
from open_llama.corpus.token_folder import TokenizedTexts
from open_llama.data.token_rows import rows_in
from open_llama.mixture.size import Size

logger = logging.getLogger(__name__)


def measured_size(survey: Survey, encoder: Encoder, packing: Packing, length: int) -> Size:
    lengths = [len(ids) + 1 for ids in encoder.each(survey.sample)]
    sample_bytes = sum(len(text.encode()) for text in survey.sample)
    tokens = pass_tokens = (sum(lengths) - len(lengths)) * survey.text_bytes / sample_bytes + survey.documents
    if packing != "concat":
        pass_tokens = sum(min(n, length) for n in lengths) * survey.documents / len(lengths)
    rows = survey.documents if packing == "pad" else pass_tokens / length
    return Size(tokens, pass_tokens, rows, len(survey.texts.shards), estimated=not survey.complete)


def token_folder_size(texts: TokenizedTexts, length: int) -> Size:
    rows = rows_in(texts, length)
    if (left_out := texts.targets - rows * length) > texts.targets / 100:
        logger.warning(
            "%s: the last %d of its %d tokens fill no row, and are not trained", texts.name, left_out, texts.targets
        )
    return Size(texts.targets, min(texts.targets, rows * length), min(rows, texts.targets / length), len(texts.shards))
