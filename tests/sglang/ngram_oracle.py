"""Runs in SGLang's environment: `ngram_oracle.py JOBS.json ANSWERS.json` does each job on SGLang's own corpus."""

import json
import sys
from pathlib import Path

import rig.serve_cpu  # noqa: F401  (It lets transformers and SGLang import on a plain CPU.)
from sglang.srt.hf_transformers.tokenizer import get_tokenizer
from sglang.srt.speculative.cpp_ngram.external_corpus import SEPARATOR_TOKEN, iter_external_corpus_chunks
from sglang.srt.speculative.cpp_ngram.ngram_corpus import NgramCorpus

NAMES = {
    "max_depth": "max_trie_depth",
    "min_breadth": "min_bfs_breadth",
    "max_breadth": "max_bfs_breadth",
    "draft_tokens": "draft_token_num",
    "external_budget": "external_sam_budget",
}


def paths(corpus, req_ids, tails, total_lens):
    """For each request, the sorted paths to all of its nodes, the root and the padding included."""
    tokens, mask = corpus.batch_get(req_ids, tails, total_lens)
    tokens, mask = tokens.reshape(len(tails), -1), mask.reshape(len(tails), corpus.draft_token_num, -1)
    return [sorted(row[seen == 1].tolist() for seen in rows) for row, rows in zip(tokens, mask, strict=True)]


def run(settings, operations, documents=(), file=None):
    """`file` is an external corpus's path, its tokenizer and the token limit."""
    limit = {"external_corpus_max_tokens": file[2]} if file else {}
    corpus = NgramCorpus(**{NAMES.get(name, name): value for name, value in settings.items()}, **limit)
    chunks = [[SEPARATOR_TOKEN] * bool(index) + document for index, document in enumerate(documents)]
    if file:
        chunks = list(iter_external_corpus_chunks(file[0], get_tokenizer(file[1]), file[2]))
    answer = {"stateful": [], "fresh": [], "ids": [token for chunk in chunks for token in chunk]}
    if chunks:
        answer["tokens"] = corpus.load_external_corpus_named("external", chunks)
    for kind, *arguments in operations:
        if kind == "put":
            corpus.batch_put(*arguments)
            corpus.synchronize()
        elif kind == "get":
            unseen = [f"new {name}" for name in arguments[0]]
            answer["stateful"].append(paths(corpus, *arguments))
            answer["fresh"].append(paths(corpus, unseen, *arguments[1:]))
            corpus.erase_match_state(unseen)
        elif kind == "erase":
            corpus.erase_match_state(*arguments)
        else:
            corpus.reset()
    return answer


def attempt(job):
    try:
        return run(**job)
    except (ValueError, RuntimeError) as error:
        return {"error": str(error)}


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: attempt(job) for name, job in jobs.items()}))
