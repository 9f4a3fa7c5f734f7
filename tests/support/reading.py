"""Reading a source as a run does, without a model."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from draftmill.prompts.reader import Kept, PromptReader, Reject
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings


def read(source=None, **keys):
    dataset = DatasetSettings(**{"name": "test", **({"source": str(source)} if source else {}), **keys})
    reader = PromptReader(dataset, resolve_source(dataset), lambda prompt: None)
    items = list(reader)
    kept = [item for item in items if isinstance(item, Kept)]
    rejects = [item for item in items if isinstance(item, Reject)]

    set_aside = [reject.place for reject in rejects if not reject.row_kept]
    assert reader.tally.rows_read == len({*(item.place for item in kept), *set_aside})
    assert reader.tally.rows_read == reader.tally.rows_kept + len(set_aside)
    prompts = [item.prompt for item in kept]
    texts = [prompt.messages[-1]["content"] for prompt in prompts if prompt.messages]
    return SimpleNamespace(
        kept=kept, rejects=rejects, prompts=prompts, texts=texts, tally=reader.tally, envelopes=reader.envelopes
    )


def read_bytes(data, name="prompts.jsonl", **keys):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read(Path(folder, name), **keys)


def read_rows_of(rows, **keys):
    return read_bytes("".join(json.dumps(row) + "\n" for row in rows), container="jsonl", **keys)
