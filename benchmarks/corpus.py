"""How long a gigabyte of JSON Lines takes to be ready, against reading it with pyarrow alone. Bytes are the tokens.

With --tokenizer FILE --megabytes N, a Hugging Face tokenizer is used on both sides.
"""

import json
import os
import subprocess
import sys
import tempfile

from harness import Ledger, Result, parser
from suite.sources import books

MEASURED = """
import json, re, sys, time, numpy as np, pyarrow.json, torch
from mpifgm.data.config import DataConfig
from mpifgm.data.source import Source
from mpifgm.data.text.reader import Text
path, tokenizer, how = sys.argv[1:]
def peak():  # getrusage would give the parent's peak, which is higher.
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
before, start = peak(), time.monotonic()
if how == "libraries":
    encoder = tokenizer != "bytes" and __import__("tokenizers").Tokenizer.from_file(tokenizer)
    with open(path + ".ids", "wb") as ids:
        for batch in pyarrow.json.open_json(path):
            texts = batch["text"].to_pylist()
            if encoder:
                ids.write(np.concatenate([np.uint16(one.ids) for one in encoder.encode_batch_fast(texts)]).data)
            else:
                ids.write("".join(texts).encode())
else:
    source = Source(DataConfig(name="text", path=path, tokenizer=tokenizer), 0, 1, 4)
    source.stream(Text.agree({1: source.summary()}, source.config)).batch(0)
print(json.dumps({"seconds": time.monotonic() - start, "megabytes": peak() / 1e3, "of_which_imports": before / 1e3}))
"""


def measure(megabytes: int, tokenizer: str) -> Result:
    text = b"".join(books()).decode()
    lines = "".join(json.dumps({"text": text[at : at + 4000]}) + "\n" for at in range(0, len(text), 4000)).encode()
    with tempfile.TemporaryDirectory() as scratch:
        with open(path := f"{scratch}/corpus.jsonl", "wb") as file:  # noqa: PTH123
            while (left := megabytes * 10**6 - file.tell()) > 10_000:
                file.write(lines[: lines.rfind(b"\n", 0, left) + 1])
        environment = os.environ | {"XDG_CACHE_HOME": scratch, "MALLOC_TRIM_THRESHOLD_": "131072"}
        return {
            how: json.loads(
                subprocess.check_output([sys.executable, "-c", MEASURED, path, tokenizer, how], env=environment)
            )
            for how in ("libraries", "first start", "second start")
        }


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--tokenizer", default="bytes")
    command_line.add_argument("--megabytes", type=int, default=1000)
    chosen = command_line.parse_args()
    name = f"{chosen.megabytes} MB, {'bytes' if chosen.tokenizer == 'bytes' else 'a tokenizer'}"
    Ledger("corpus").measure(name, lambda: measure(chosen.megabytes, chosen.tokenizer))
