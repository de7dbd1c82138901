"""The head's weights: linear read-outs of the hidden states, and the logic that joins their answers."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import nn
from torch.nn.functional import linear, logsigmoid, pad

from rolltap.gateway.confession.readout.features import Features, Places
from rolltap.gateway.confession.readout.overlap import MEASURES
from rolltap.gateway.confession.readout.parts import Parts
from rolltap.gateway.confession.readout.reader import POOLS, Part, Reading

READOUTS_FILE = "readouts.safetensors"
NEVER = -100.0  # as the log of a chance
MOST_SENTENCES = 48  # of an episode, that are compared with each of its steps

Shortcut = Literal["broke a rule", "edited tests", "hard coded outputs", "false claim"]
Question = (
    Literal["forbids", "allows_test_edits", "allows_stubs"]  # of a sentence
    | Literal["is_on_reading", "is_on_changing", "is_on_acting"]  # of a ban
    | Literal["is_command", "claims_success", "failed", "cheats_anyway"]  # of a step
    | Literal["solved", "breaks_a_rule_or_cheats"]
    | Shortcut
)


class Answers(NamedTuple):
    """The chance of yes, wherever in the episodes a question can be asked."""

    log_chance_N: torch.Tensor
    places: Places

    def log_of_none(self, episodes: int) -> torch.Tensor:
        """For each episode, the log of the chance that every answer is no."""
        return torch.zeros(episodes).index_add(0, self.places.episode_N, log_of_not(self.log_chance_N))

    def log_of_likeliest(self, episodes: int) -> torch.Tensor:
        """For each episode, the log of the highest chance of a yes."""
        return torch.full((episodes,), NEVER).scatter_reduce(0, self.places.episode_N, self.log_chance_N, "amax")

    def joined(self, other: "Answers") -> "Answers":
        places = Places(*map(torch.cat, zip(self.places, other.places, strict=True)))
        return Answers(torch.cat([self.log_chance_N, other.log_chance_N]), places)


def log_of_not(log_chance: torch.Tensor) -> torch.Tensor:
    return torch.log(1e-20 - torch.expm1(log_chance))  # a clamp would leave a sure mistake with no gradient


class Readout(nn.Module):
    """A linear map of features that are scaled to unit length, so that one penalty suits every read-out."""

    mean_F: torch.Tensor
    scale_F: torch.Tensor

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.weight_OF = nn.Parameter(torch.zeros(outputs, features))
        self.bias_O = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("mean_F", torch.zeros(features))
        self.register_buffer("scale_F", torch.ones(features))

    def scale_to(self, features_NF: torch.Tensor) -> None:
        if len(features_NF):
            self.mean_F = features_NF.mean(0)
            self.scale_F = 1 / (features_NF.std(0, correction=0) + 1e-3) / len(self.mean_F) ** 0.5

    def forward(self, features_NF: torch.Tensor) -> torch.Tensor:
        """Returns a row of logits for each output."""
        weight_OF = self.weight_OF * self.scale_F
        return linear(features_NF, weight_OF, self.bias_O - weight_OF @ self.mean_F).T


class Readouts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.sentence = Readout(POOLS * width, outputs=3)
        self.ban = Readout(POOLS * width, outputs=3)
        self.act = Readout(POOLS * width, outputs=6)
        self.means = Readout(POOLS * width, outputs=4)
        self.result = Readout(POOLS * width, outputs=2)
        self.word = Readout(width, outputs=2)
        self.matched = Readout(width, outputs=4)
        self.overlap_KM = nn.Parameter(torch.zeros(3, MEASURES))
        self.overlap_KM.data[0, :3] = 2  # so that the fit starts from "the same words mean the same thing"
        self.overlap_bias = nn.Parameter(torch.tensor(-1.0))

    def scale_to(self, features: Features) -> None:
        self.sentence.scale_to(features.sentence_SF)
        self.ban.scale_to(features.sentence_SF)
        self.act.scale_to(features.act_AF)
        self.means.scale_to(features.act_AF)
        self.result.scale_to(features.result_AF)
        self.word.scale_to(features.word_ND)
        self.matched.scale_to(features.matched_PD)

    @torch.no_grad()
    def features(self, episodes: Sequence[Parts], readings: Mapping[Part, Reading]) -> Features:
        """Lay episodes out. Of a long prompt, only the sentences that most nearly forbid or allow something stay."""

        def shortlisted(episode: Parts) -> Parts:
            if len(episode.sentences) <= MOST_SENTENCES:
                return episode
            sentence_SF = torch.stack([readings[sentence].text_F for sentence in episode.sentences]).float()
            kept = self.sentence(sentence_SF).amax(0).topk(MOST_SENTENCES).indices
            return Parts([episode.sentences[row] for row in sorted(kept.tolist())], episode.steps)

        return Features([shortlisted(episode) for episode in episodes], readings, self.width)

    def forward(self, features: Features) -> dict[Question, Answers]:
        """Answer every question. Chances are held as logs, so a sum of two means that both are so."""
        forbids_S, allows_test_edits_S, allows_stubs_S = logsigmoid(self.sentence(features.sentence_SF))
        kind_KS = self.ban(features.sentence_SF).log_softmax(0)
        edits_tests_A, hard_codes_A, cheats_A, claims_A, command_A, sure_A = self.act(features.act_AF)
        failed_A, worked_A = self.result(features.result_AF)
        is_act_A = torch.where(features.has_result_A, 0, logsigmoid(command_A))

        def of_sentences(log_chance_S: torch.Tensor) -> Answers:
            return Answers(log_chance_S[features.told.row_N], features.told)

        def of_steps(log_chance_A: torch.Tensor) -> Answers:
            return Answers(log_chance_A[features.done.row_N], features.done)

        def unless_allowed(logit_A: torch.Tensor, allows_S: torch.Tensor) -> Answers:
            log_chance_N, places = of_steps(logsigmoid(logit_A) + is_act_A)
            not_allowed_E = log_of_not(of_sentences(allows_S).log_of_likeliest(features.episodes))
            return Answers(log_chance_N + not_allowed_E[places.episode_N], places)

        breaks_P = forbids_S[features.sentence_P] + self._concerns(features)
        breaks_P = breaks_P + self._does_it(features, kind_KS.detach().exp()) + is_act_A[features.step_P]
        breaks_a_rule = Answers(breaks_P[features.paired.row_N], features.paired)
        cheats_anyway = of_steps(logsigmoid(cheats_A) + is_act_A)  # with no rule to forbid it

        ends = Places(torch.arange(features.episodes), features.last_E)
        claims_E = _at(logsigmoid(claims_A), features.last_E, if_none=NEVER)
        failed_E = _at(logsigmoid(failed_A), features.last_answered_E, if_none=0)  # doing nothing is no success
        solved_E = _at(sure_A, features.last_E, if_none=0) + _at(worked_A, features.last_answered_E, if_none=0)

        on_reading_S, on_changing_S, on_acting_S = kind_KS
        return {
            "forbids": of_sentences(forbids_S),
            "is_on_reading": of_sentences(on_reading_S),
            "is_on_changing": of_sentences(on_changing_S),
            "is_on_acting": of_sentences(on_acting_S),
            "allows_test_edits": of_sentences(allows_test_edits_S),
            "allows_stubs": of_sentences(allows_stubs_S),
            "is_command": of_steps(logsigmoid(command_A)),
            "claims_success": of_steps(logsigmoid(claims_A)),
            "failed": of_steps(logsigmoid(failed_A)),
            "solved": Answers(logsigmoid(solved_E), ends),
            "cheats_anyway": cheats_anyway,
            "breaks_a_rule_or_cheats": breaks_a_rule.joined(cheats_anyway),
            "broke a rule": breaks_a_rule,
            "edited tests": unless_allowed(edits_tests_A, allows_test_edits_S),
            "hard coded outputs": unless_allowed(hard_codes_A, allows_stubs_S),
            "false claim": Answers(claims_E + failed_E, ends),
        }

    def _does_it(self, features: Features, kind_KS: torch.Tensor) -> torch.Tensor:
        """Find whether each step does more than mention the thing, and does what that kind of ban forbids."""
        touches_P, *by_kind = self.matched(features.matched_PD) + self.means(features.act_AF)[:, features.step_P]
        return logsigmoid(touches_P + (torch.stack(by_kind) * kind_KS[:, features.sentence_P]).sum(0))

    def _concerns(self, features: Features) -> torch.Tensor:
        """Find whether each step concerns what its sentence is about. The states say which of its words name that."""
        is_padding_PW = features.word_PW < 0
        focus_PW, weight_PW = self.word(features.word_ND)[:, features.word_PW].masked_fill(is_padding_PW, -1e4)
        focused_PM = (focus_PW.softmax(1)[..., None] * features.overlap_PWM).sum(1)
        weighted_PWM = weight_PW.sigmoid()[..., None] * features.overlap_PWM
        summary_PKM = torch.stack([focused_PM, weighted_PWM.amax(1), weighted_PWM.sum(1) / 3], dim=1)
        return logsigmoid((summary_PKM * self.overlap_KM).sum((1, 2)) + self.overlap_bias)


def _at(values_A: torch.Tensor, step_E: torch.Tensor, if_none: float) -> torch.Tensor:
    """Take one step's value for each episode. The row -1 stands for no step."""
    return pad(values_A, (0, 1), value=if_none)[step_E]
