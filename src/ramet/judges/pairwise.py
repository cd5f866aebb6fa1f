"""The built-in strategy: a model compares a group's answers two at a time, and each gets the mean of its verdicts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean, pstdev
from typing import NamedTuple, TypeAlias

from ramet.engines.base import ChatModel
from ramet.errors import is_outage
from ramet.judges.base import Comparison, Response
from ramet.judges.calls import JudgeClient, Question, VerdictOrError
from ramet.judges.genrm_terms import with_terms
from ramet.judges.prompts import JudgeInput, Prompter
from ramet.judges.settings import GENRM, GroupJudgeSettings, Pairing
from ramet.judges.verdicts import Scale, ScoresAndRanking, SevenPoints, Verdict
from ramet.records import Message

_COUNTS = ("num_calls", "num_malformed", "num_comparisons", "num_failed", "num_prompt_tokens", "num_generated_tokens")

Pair: TypeAlias = tuple[int, int]


def representatives(pairing: Pairing, answers: Sequence[str]) -> list[int]:
    """For each answer, the one that is judged in its place. Equal answers are judged once, and so get one reward."""
    if pairing == "neighbours":
        return list(range(len(answers)))
    first: dict[str, int] = {}
    return [first.setdefault(answer.strip(), index) for index, answer in enumerate(answers)]


def comparisons(pairing: Pairing, members: Sequence[int], *, both_orders: bool) -> list[tuple[Pair, ...]]:
    """Each comparison as the orders that it is shown in. It counts only if all of them get a verdict."""
    if pairing == "neighbours":
        pairs = list(zip(members[::2], members[1::2], strict=False))
    elif pairing == "all_pairs" or len(members) < 2 or (len(members) == 2 and both_orders):
        pairs = list(combinations(members, 2))
    else:
        pairs = list(zip(members, [*members[1:], members[0]], strict=True))
    return [((i, j), (j, i)) if both_orders else ((i, j),) for i, j in pairs]


class _Judged(NamedTuple):
    pair: Pair
    number: int
    verdict: Verdict


class PairwiseJudge:
    """A `ComparisonStrategy` for the types `pairwise` and `genrm_compare`, which differ in their scale."""

    def __init__(self, settings: GroupJudgeSettings, model: ChatModel, seed: int) -> None:
        self._settings = settings
        self._is_genrm = settings.type == GENRM
        self._tie = settings.default_score if self._is_genrm else 0.0
        scale: Scale = ScoresAndRanking(settings) if self._is_genrm else SevenPoints()
        self._prompter = Prompter(settings, model.control_texts)
        self._client = JudgeClient(settings, model, scale, seed)

    async def compare(
        self,
        conversation: Sequence[Message],
        responses: Sequence[Response],
        principle: str | None,
        reference: str | None,
    ) -> Comparison:
        settings = self._settings
        answers = [response.answer for response in responses]
        stands_for = representatives(settings.comparison_strategy, answers)
        members = sorted(set(stands_for))
        scores: defaultdict[int, list[float]] = defaultdict(list)
        planned = []
        for orders in comparisons(settings.comparison_strategy, members, both_orders=settings.both_orders):
            if len({answers[index].strip() for index in orders[0]}) > 1:
                planned.append(orders)
            else:
                scores |= {index: [self._tie] for index in orders[0]}
        if len(members) == 1:
            scores[0] = [self._tie]

        counts = Counter(dict.fromkeys(_COUNTS, 0))
        judged, errors = await self._judge(JudgeInput(conversation, principle, reference), answers, planned, counts)
        for each in judged:
            for index, reward in zip(each.pair, each.verdict.rewards, strict=True):
                scores[index].append(reward)
        rewards = {index: fmean(scores[member]) for index, member in enumerate(stands_for) if member in scores}
        if self._is_genrm and rewards:
            adjusted = with_terms(settings, [responses[index] for index in rewards], list(rewards.values()))
            rewards = dict(zip(rewards, adjusted, strict=True))
        verdicts = [
            {"response_i": j.pair[0], "response_j": j.pair[1], "judge_idx": j.number, **j.verdict.said} for j in judged
        ]
        metrics = dict(counts) | dict(self._metrics([each.verdict for each in judged]))
        error = str(errors[0]) if errors else None
        in_order = [rewards.get(index) for index in range(len(answers))]
        return Comparison(in_order, metrics, verdicts, error, any(map(is_outage, errors)))

    async def _judge(
        self, shared: JudgeInput, answers: Sequence[str], planned: Sequence[tuple[Pair, ...]], counts: Counter[str]
    ) -> tuple[list[_Judged], list[Exception]]:
        """A comparison is dropped whole, since one order without the other would pay for a position."""
        passes = [(n, orders) for n in range(self._settings.num_judges_per_comparison) for orders in planned]
        questions = [
            Question(self._prompter.prompt(shared, answers[i], answers[j]), n)
            for n, orders in passes
            for i, j in orders
        ]
        outcomes: Iterator[VerdictOrError] = iter(await self._client.ask(questions, counts) if questions else ())
        judged, errors = [], []
        for number, orders in passes:
            found = [(pair, next(outcomes)) for pair in orders]
            failures = [outcome for _, outcome in found if isinstance(outcome, Exception)]
            if failures:
                errors.append(failures[0])
            else:
                judged += [_Judged(pair, number, each) for pair, each in found if isinstance(each, Verdict)]
        counts.update(num_comparisons=len(passes), num_failed=len(errors))
        return judged, errors

    def _metrics(self, verdicts: Sequence[Verdict]) -> Iterator[tuple[str, float]]:
        yield "num_verdicts", len(verdicts)
        yield "num_net_first", sum(verdict.preference for verdict in verdicts)
        if self._is_genrm and verdicts:
            scores = [verdict.said[key] for verdict in verdicts for key in ("score_1", "score_2")]
            yield "mean_individual_score", fmean(scores)
            yield "std_individual_score", pstdev(scores)
            yield "tiebreak_usage_rate", fmean(each.said["score_1"] == each.said["score_2"] for each in verdicts)
