"""How text becomes token ids: by its bytes, or by a Hugging Face tokenizer."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from mpifgm.data.config import BYTE_TOKENS
from mpifgm.errors import Refusal

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|end▁of▁sentence|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def id_type(vocabulary: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary <= 1 << 16 else "<u4")


class Bytes:
    """A document ends with the byte 0, which no text has."""

    size, dtype = 256, np.dtype(np.uint8)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def encode_documents(self, texts: pa.Array) -> np.ndarray:
        nothing, end = (pa.scalar(text, pa.large_string()) for text in ("", "\0"))
        _, offsets, data = compute.binary_join_element_wise(texts, nothing, end).buffers()
        return np.frombuffer(data, np.uint8, np.frombuffer(offsets, np.int64)[len(texts)])


class HuggingFace:
    """A document ends with the tokenizer's own token for that, or else with an empty line."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer, self.size = tokenizer, max(tokenizer.get_vocab().values(), default=0) + 1
        self.dtype = id_type(self.size)
        ends = [number for name in _END_TOKENS if (number := tokenizer.token_to_id(name)) is not None]
        self._end = ends[:1] or self.encode("\n\n").tolist()

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, self.dtype)

    def encode_documents(self, texts: pa.Array) -> np.ndarray:
        encoded = self._tokenizer.encode_batch_fast(texts.to_pylist(), add_special_tokens=False)
        return np.fromiter(itertools.chain.from_iterable(each.ids + self._end for each in encoded), self.dtype)


@functools.cache
def named(name: str) -> Bytes | HuggingFace:
    if name == BYTE_TOKENS:
        return Bytes()
    if not Path(name).is_file():
        raise Refusal(f'data.tokenizer: {name} is not a file. Name a Hugging Face tokenizer.json, or "bytes".')
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise Refusal("data.tokenizer needs Hugging Face's tokenizers. Run: pip install tokenizers") from error
    try:
        tokenizer = Tokenizer.from_file(name)
    except Exception as error:  # The library raises nothing narrower.
        raise Refusal(f"data.tokenizer: {name} is not a readable tokenizer.json ({error}). Fetch it again.") from error
    return HuggingFace(tokenizer)
