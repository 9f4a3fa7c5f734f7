"""A slow, plain n-gram corpus to hold the real one to, and seeded operations to run on both."""

import heapq
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from draftmill.drafters.ngram.automaton import SuffixAutomaton
from draftmill.drafters.ngram.corpus import NgramCorpus

DEFAULTS = {"max_depth": 18, "min_breadth": 1, "max_breadth": 10, "draft_tokens": 8, "match_type": "BFS"}


@dataclass(order=True)
class Candidate:
    """Compared by probability alone, so that ties fall as a bottom-up binary heap has them."""

    negated_probability: float
    path: tuple = field(compare=False)


class PlainCorpus:
    """Keeps n-grams in a dict and documents in lists, and searches all of them for each question."""

    def __init__(self, settings, documents=()):
        self.settings, self.documents = DEFAULTS | settings, [tuple(document) for document in documents]
        self.grams = {}  # n-gram: count, from the least recently used on.
        self.evictions = 0

    def put(self, tokens):
        for start in range(len(tokens)):
            window = tuple(tokens[start : start + self.settings["max_depth"]])
            while 1 + len(self.grams) + len(window) > self.settings["capacity"]:
                del self.grams[next(iter(self.grams))]
                self.evictions += 1
            for length in range(len(window), 0, -1):
                self.grams[window[:length]] = self.grams.pop(window[:length], 0) + 1

    def paths(self, tail):
        """In the order in which they join the tree."""
        tail = tuple(tail[-self.settings["max_depth"] :])
        suffixes = [tail[start:] for start in range(len(tail))]
        external_budget = self.settings["external_budget"] if self.documents else 0
        own = self._grow(suffixes, self._after_in_trie, self.settings["draft_tokens"] - 1 - external_budget)
        distinct = [s for s in suffixes if s == tail or self._ends(s) != self._ends(tail[-len(s) - 1 :])]
        return list(dict.fromkeys(own + self._grow(distinct, self._after_in_documents, external_budget)))

    def _after_in_trie(self, context):
        """{token: count}, the most recent first."""
        return {gram[-1]: count for gram, count in reversed(self.grams.items()) if gram[:-1] == context}

    def _after_in_documents(self, context):
        ends = reversed(self._ends(context))
        return Counter(self.documents[at][end] for at, end in ends if end < len(self.documents[at]))

    def _ends(self, context):
        return [
            (at, end)
            for at, document in enumerate(self.documents)
            for end in range(len(context), len(document) + 1)
            if document[end - len(context) : end] == context
        ]

    def _grow(self, suffixes, after, budget):
        explore = self._by_recency if self.settings["match_type"] == "BFS" else self._by_frequency
        paths = {}
        for suffix in suffixes:
            for path in explore(suffix, after):
                if len(paths) == budget:
                    return list(paths)
                paths[path] = None
        return list(paths)

    def _by_recency(self, suffix, after):
        longest, least = self.settings["max_depth"] - 1, self.settings["min_breadth"]
        narrowing = (self.settings["max_breadth"] - least) / longest
        queue = deque([((), (longest - len(suffix)) * narrowing + least)])
        while queue:
            path, breadth = queue.popleft()
            for token in list(after(suffix + path))[: max(1, int(breadth))]:
                yield (*path, token)
                queue.append(((*path, token), breadth - narrowing))

    def _by_frequency(self, suffix, after):
        heap, taken = [], Candidate(-1.0, ())
        while True:
            counts = after(suffix + taken.path)
            best = sorted(counts, key=lambda token: (-counts[token], token))[: self.settings["max_breadth"]]
            total = sum(counts[token] for token in best)
            for token in best:
                heapq.heappush(heap, Candidate(counts[token] / total * taken.negated_probability, (*taken.path, token)))
            if not heap:
                return
            taken = heapq.heappop(heap)
            yield taken.path


def sample_set_of(settings, documents=()):
    return NgramCorpus(**settings, external=SuffixAutomaton(documents) if documents else None)


def scenario(seed, match_type, *, evicting, external, steps=60, orderly=False):
    """Settings, external documents and operations. Few distinct tokens, in recurring phrases, make long matches
    and many ties. Requests grow, stand still, jump, shrink and end. Unless `orderly`, they also change their text
    and send short tails."""
    odd = 0 if orderly else 1
    draw = random.Random(seed)
    vocabulary = [*range(draw.choice([2, 4, 12])), 2**31 - 1]
    phrases = [draw.choices(vocabulary, k=draw.randint(2, 12)) for _ in range(4)]

    def text(length):
        tokens = []
        while len(tokens) < length:
            tokens += draw.choice(phrases) if draw.random() < 0.4 else draw.choices(vocabulary, k=3)
        return tokens[:length]

    depth, least, width = draw.choice([2, 3, 5, 8, 18]), draw.randint(1, 3), draw.choice([1 + external, 4, 8, 24])
    settings = {
        "max_depth": depth,
        "min_breadth": least,
        "max_breadth": least + draw.choice([0, 1, 3, 9]),
        "draft_tokens": width,
        "match_type": match_type,
        "capacity": depth + draw.choice([1, 10, 60, 200]) if evicting else 50_000,
        "external_budget": draw.randint(1, width - 1) if external else 0,
    }
    documents = [text(draw.randint(1, 25)) for _ in range(draw.randint(1, 5))] if external else []

    operations, requests, script = [], {}, {}
    for _ in range(steps):
        kind = draw.choices(["put", "learn", "get", "erase", "reset"], [15, 15, 60, 5, 1])[0]
        chosen = draw.sample("abcde", draw.randint(1, 4))
        if kind == "put":
            operations.append(["put", [text(draw.randint(0, 20)) for _ in chosen]])
        elif kind == "learn":  # As serving does, which brings in the very suffixes that were missing.
            operations.append(["put", [(requests.get(name, []) + script.get(name, [])[:4])[-20:] for name in chosen]])
        elif kind == "get":
            for name in chosen:
                tokens, coming = requests.get(name) or text(draw.randint(1, 20)), script.get(name) or text(40)
                step = draw.choices([0, 1, 2, 4, depth, depth + 3, "shrink", "change"], [2, 12, 4, 2, 1, 1, 1, odd])[0]
                if step == "shrink":
                    requests[name] = tokens[: draw.randint(1, len(tokens))]
                elif step == "change":
                    requests[name] = text(len(tokens) + 1)
                else:
                    requests[name], script[name] = tokens + coming[:step], coming[step:]
            keep = draw.choices([depth, depth + 5, 1, 2], [12, 2, odd, odd], k=len(chosen))
            tails = [requests[name][-length:] for name, length in zip(chosen, keep, strict=True)]
            operations.append(["get", chosen, tails, [len(requests[name]) for name in chosen]])
        elif kind == "erase":
            operations.append(["erase", chosen])
            requests = {name: tokens for name, tokens in requests.items() if name not in chosen}
        else:
            operations.append(["reset"])
    return settings, documents, operations


def replay(corpus, operations):
    """Yields each operation once it is done, with its trees if it has any."""
    methods = {
        "put": corpus.batch_put,
        "get": corpus.batch_get,
        "erase": corpus.erase_match_state,
        "reset": corpus.reset,
    }
    for kind, *arguments in operations:
        yield kind, arguments, methods[kind](*arguments)
