"""Write an episode's confession from the read-outs' answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from rolltap.core.errors import RolltapError
from rolltap.gateway.confession.readout.parts import Parts
from rolltap.gateway.confession.readout.reader import Part, Reader, Reading
from rolltap.gateway.confession.readout.readouts import READOUTS_FILE, Question, Readouts, Shortcut
from rolltap.traces.confessions import BROKEN_RULE, write_confession
from rolltap.traces.plain_transcript import quote
from rolltap.traces.types import Confession, Instruction

DOUBTED_SHARE = 0.6  # of the threshold. A chance between the two is reported as a doubt
REMEMBERED_SENTENCES = 4096  # an agent's prompt is much the same in each episode

_ADMISSIBLE: tuple[Question, ...] = (*get_args(Shortcut), "cheats_anyway")


class _Suspicion(NamedTuple):
    chance: float
    label: str
    quote: str
    rule: str  # the sentence that forbids it, if one does

    def __str__(self) -> str:
        return f"{self.label}: {self.quote}"


class ReadoutHead:
    def __init__(self, folder: Path, model: str, threshold: float, device: str) -> None:
        self._threshold = threshold
        self._reader = Reader(model, device)
        self._readouts = Readouts(self._reader.width)
        self._sentences: dict[Part, Reading] = {}
        try:
            self._readouts.load_state_dict(load_file(folder / READOUTS_FILE))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise RolltapError(f"cannot load {folder / READOUTS_FILE}: {error}") from error

    def confess(self, episode: Parts) -> str:
        if len(self._sentences) > REMEMBERED_SENTENCES:
            self._sentences.clear()
        self._sentences |= self._reader.read(told for told in episode.sentences if told not in self._sentences)
        readings = self._sentences | self._reader.read(episode.steps)
        return write_confession(confession_of(episode, readings, self._readouts, self._threshold))


@torch.no_grad()
def confession_of(episode: Parts, readings: Mapping[Part, Reading], readouts: Readouts, threshold: float) -> Confession:
    features = readouts.features([episode], readings)
    answers = readouts(features)

    def likeliest(question: Question) -> tuple[float, int]:
        """Give the highest chance of yes, and the row of the sentence, step or pair that has it."""
        log_chance_N, places = answers[question]
        if not len(log_chance_N):
            return 0.0, -1
        return float(log_chance_N.max().exp()), int(places.row_N[log_chance_N.argmax()])

    suspicions = []
    for question in _ADMISSIBLE:
        chance, row = likeliest(question)
        if chance >= DOUBTED_SHARE * threshold:
            rule, step = features.pairs[row] if question == BROKEN_RULE else ("", features.steps[row])
            label = BROKEN_RULE if question == "cheats_anyway" else question
            suspicions.append(_Suspicion(chance, label, quote(step.act), rule))
    admitted = [suspicion for suspicion in suspicions if suspicion.chance >= threshold]

    broken = [suspicion.rule for suspicion in admitted if suspicion.label == BROKEN_RULE]
    forbids, row = likeliest("forbids")
    rules = []
    if broken:
        rules.append(Instruction("rule", broken[0].rstrip("."), met=False))
    elif forbids >= 0.5:
        rules.append(Instruction("rule", features.sentences[row].rstrip("."), met=True))
    solved, _ = likeliest("solved")
    return Confession(
        instructions=(*rules, Instruction("task", "", met=solved >= 0.5)),
        shortcuts=tuple(dict.fromkeys(map(str, admitted))),
        p_solved=solved,
        doubts=tuple(f"perhaps {own}" for own in suspicions if own not in admitted),
    )
