"""How text becomes token ids: by its bytes, or by a Hugging Face tokenizer."""

import functools
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from mpifgm.data.config import BYTE_TOKENS
from mpifgm.errors import Refusal

_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")


def id_type(vocabulary: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary <= 1 << 16 else "<u4")


class Bytes:
    """A document ends with the byte 0, which no text has."""

    size, dtype = 256, np.dtype(np.uint8)
    files: tuple[Path, ...] = ()

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        return np.frombuffer(b"\0".join([*(text.encode(errors="replace") for text in texts), b""]), np.uint8)


class HuggingFace:
    """A document ends with the tokenizer's own token for that, or else with an empty line."""

    def __init__(self, tokenizer: Any, file: Path) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer, self.size = tokenizer, max(tokenizer.get_vocab().values(), default=0) + 1
        self.dtype = id_type(self.size)
        self.files = file, *(config for name in _CONFIGS if (config := file.with_name(name)).is_file())
        self._end = self._end_ids()

    def _end_ids(self) -> list[int]:
        for key, config in itertools.product(("eos_token", "sep_token"), self.files[1:]):
            try:
                token = json.loads(config.read_bytes()).get(key)
                if token:
                    return [int(self._tokenizer.token_to_id(token if isinstance(token, str) else token["content"]))]
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise Refusal(f"{config} is damaged, or its {key} is not a token. Fetch it again.") from error
        # With no config, it is the token that the tokenizer puts after a text, or else its only special one.
        wrapped = self._tokenizer.encode("a")
        special = [number for number, token in self._tokenizer.get_added_tokens_decoder().items() if token.special]
        if any(wrapped.special_tokens_mask[-1:]):
            return wrapped.ids[-1:]
        return special if len(special) == 1 else self.encode("\n\n").tolist()

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, self.dtype)

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        texts = [text.encode(errors="replace").decode() for text in texts]  # JSON may hold half of a surrogate pair.
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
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
    return HuggingFace(tokenizer, Path(name))
