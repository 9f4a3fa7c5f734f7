"""The order in which a dataset's rows are taken: from the top, or seeded."""

import json
import tempfile
from array import array
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice

import xxhash

from draftmill.errors import DataError
from draftmill.prompts.containers.opening import Block, open_blocks
from draftmill.prompts.rows import Place, Row
from draftmill.prompts.sources.files import Source, SourceFile
from draftmill.recipe import DatasetSettings
from draftmill.runtime.progress import raise_if_stopped

# Files are often ordered by topic, so a remote sample comes from this many blocks at once...
BLOCKS_IN_A_ROUND = 16
# ...or from as few as this, where they are so large that they hold many times the quota.
FEWEST_BLOCKS = 4
QUOTAS_IN_A_ROUND = 10


def draw_rows(source: Source, dataset: DatasetSettings) -> Generator[Row, None, None]:
    """With a sample, the caller stops when it has enough, and the rest is never fetched."""
    if dataset.is_sampled:
        yield from _shuffled(source, dataset)
    else:
        yield from islice(_in_order(source.files(), dataset), dataset.limit)


def _in_order(files: Sequence[SourceFile], dataset: DatasetSettings) -> Iterator[Row]:
    for file in files:
        with open_blocks(file, dataset) as blocks:
            for block in blocks:
                yield from block()


def _shuffled(source: Source, dataset: DatasetSettings) -> Iterator[Row]:
    quota = dataset.limit or 0
    if not source.is_remote:
        yield from _in_seeded_order(_in_order(source.files(), dataset), dataset.seed)
        return

    def one_round(first: Block) -> Iterator[Row]:
        block: Block | None = first
        taken = rows = 0
        while block:
            taken += 1
            for row in block():
                rows += 1
                yield row
            spread = taken >= BLOCKS_IN_A_ROUND or (taken >= FEWEST_BLOCKS and rows >= QUOTAS_IN_A_ROUND * quota)
            block = None if rows >= quota and spread else next(blocks, None)

    with ExitStack() as stack:
        blocks = _scattered_blocks(source.files(), dataset, stack)
        for first in blocks:
            yield from _in_seeded_order(one_round(first), dataset.seed)


def _scattered_blocks(files: Sequence[SourceFile], dataset: DatasetSettings, stack: ExitStack) -> Iterator[Block]:
    """Yields one block of each file in turn. A file is opened when its turn first comes."""

    def seeded(count: int, salt: str) -> list[int]:
        return sorted(range(count), key=lambda index: _rank(dataset.seed, salt, -index))

    def of_file(file: SourceFile) -> Generator[Block, None, None]:
        with open_blocks(file, dataset) as blocks:
            yield from (blocks[index] for index in seeded(len(blocks), file.name))

    queue = deque(of_file(files[index]) for index in seeded(len(files), ""))
    for blocks in queue:
        stack.callback(blocks.close)
    while queue:
        if block := next(queue[0], None):
            queue.rotate(-1)
            yield block
        else:
            queue.popleft()


def _in_seeded_order(rows: Iterator[Row], seed: int) -> Iterator[Row]:
    """Rows wait on disk. A row's rank comes from its number, so rows added at the end leave the others' order alone."""
    ranks, offsets = array("Q"), array("Q")
    with explained_spool(), tempfile.TemporaryFile() as spool:
        for row in rows:
            raise_if_stopped()
            place = row.place
            ranks.append(_rank(seed, place.file, place.row))
            offsets.append(spool.tell())
            spool.write(json.dumps([place.file, place.row, place.line, row.value, row.fault]).encode() + b"\n")
        for index in sorted(range(len(ranks)), key=ranks.__getitem__):
            spool.seek(offsets[index])
            file, number, line, value, fault = json.loads(spool.readline())
            yield Row(Place(file, number, line), value, fault)


@contextmanager
def explained_spool() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except OSError as error:
        raise DataError(
            f"can't keep the rows that are shuffled or joined in the temporary folder, {tempfile.tempdir or '/tmp'}: "
            f"{error.strerror}; free some space there, or point TMPDIR at a larger disk"
        ) from error


def _rank(seed: int, name: str, number: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{name} {number}".encode(errors="surrogateescape"), seed)
