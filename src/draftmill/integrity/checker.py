"""All checks that need only one shard of states and its samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from draftmill.integrity.authorship import TopChoices
from draftmill.integrity.meaning import MeaningCheck
from draftmill.integrity.samples import BAD_ANSWERS, SOURCE_TEXT, Finding, Generated, Sample
from draftmill.integrity.structure import check_structure
from draftmill.integrity.tensors import check_form, check_values
from draftmill.prompts.decoding import DECODED
from draftmill.prompts.prompt import Prompt
from draftmill.prompts.templating import ChatTemplate
from draftmill.store.states import SampleStates, StatesHeader
from draftmill.store.states.codecs import dequantized, is_int4
from draftmill.target import Target

_AS_IT_WAS_SERVED = ("wrong_prompt_ending", "doubled_bos")
"""These are only warnings for imported token ids: the model did see that prompt."""


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    scales: list[float] | None = None
    """These are the scales of each aux state, and then of the final one."""
    explained: float | None = None

    @property
    def fails(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


@dataclass(frozen=True)
class Expectations:
    header: Mapping[str, Any]
    temperature: float
    positions: int


class Checker:
    def __init__(self, target: Target, template: ChatTemplate) -> None:
        self.target, self.template = target, template
        self._meaning = MeaningCheck(target)

    def release(self) -> None:
        """Forget the target's head, which is gigabytes."""
        self._meaning.release()

    def check(
        self,
        samples: Sequence[Sample],
        header: StatesHeader,
        stored: Sequence[SampleStates],
        refused: Mapping[str, str],
        expected: Expectations,
    ) -> list[Outcome]:
        outcomes = self.check_states(samples, stored, refused, expected)
        for sample, outcome in zip(samples, outcomes, strict=True):
            findings = self.check_tokens(sample).findings
            if asdict(header) != expected.header:
                message = f"The shard says it holds {asdict(header)}, not {expected.header}."
                findings.append(Finding("wrong_header", message))
            outcome.findings[:0] = findings
        return outcomes

    def check_tokens(self, sample: Sample) -> Outcome:
        if sample.revision == SOURCE_TEXT:  # The target teaches on it, so it need not be a good answer.
            findings = check_structure(sample, self.target, self.template)
            return Outcome([each for each in findings if each.code not in BAD_ANSWERS])
        if DECODED not in sample.prompt.messages[-1]:
            return Outcome(list(check_structure(sample, self.target, self.template)))
        # A prompt that came as ids may declare tools anywhere in its text, and may have had other template arguments.
        whole = {"role": "system", "content": self.template.decode(sample.prompt_ids.tolist())}
        sample = replace(sample, prompt=Prompt([whole, sample.prompt.messages[-1]]))
        findings = check_structure(sample, self.target, self.template)
        return Outcome([replace(f, severity="warning") if f.code in _AS_IT_WAS_SERVED else f for f in findings])

    def count_top_choices(self, samples: Iterable[SampleStates]) -> TopChoices:
        return TopChoices.total(map(self._meaning.count_top_choices, samples))

    def check_states(
        self,
        samples: Sequence[Generated],
        stored: Sequence[SampleStates],
        refused: Mapping[str, str],
        expected: Expectations,
    ) -> list[Outcome]:
        # `int8` rows are checked as they are. Only `int4` ones must be decoded.
        by_id = {s.sample_id: replace(s, aux=dequantized(s.aux)) if is_int4(s.aux) else s for s in stored}
        outcomes = []
        readable = []
        layers = expected.header["layers"]
        for sample in samples:
            outcome = Outcome()
            outcomes.append(outcome)
            if reason := refused.get(sample.sample_id):
                outcome.findings.append(Finding("refused", f"The engine could not extract it: {reason}."))
            elif malformed := list(check_form(by_id.get(sample.sample_id), sample, self.target.shape, layers)):
                outcome.findings += malformed
            elif len(sample.output_ids):
                findings, outcome.scales = check_values(by_id[sample.sample_id], layers)
                outcome.findings += findings
                in_vocabulary = 0 <= sample.output_ids.min() <= sample.output_ids.max() < self.target.shape.vocab_size
                if outcome.scales and in_vocabulary:
                    readable.append((sample, outcome))

        pairs = [(sample, by_id[sample.sample_id]) for sample, _ in readable]
        meanings = self._meaning.check(pairs, expected.positions, expected.temperature)
        for (_, outcome), meaning in zip(readable, meanings, strict=True):
            outcome.explained = meaning.explained
            outcome.findings += [meaning.finding] if meaning.finding else []
        return outcomes
