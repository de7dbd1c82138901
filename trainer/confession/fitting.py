"""Fit a head's read-outs to lessons. The model reads each distinct text once, and takes no gradient."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from rolltap.core.progress import progress
from rolltap.gateway.confession.readout.reader import Part, Reader, Reading
from rolltap.gateway.confession.readout.readouts import Question, Readouts
from rolltap.trainer.confession.lessons import Lesson

PENALTY = 0.03  # on the square of each weight
UNSCALED_PENALTY = 0.3  # on biases too, or one factor of a product could drift to "always yes", and stay there
ITERATIONS = 100


def fitted(phrases: Sequence[Lesson], episodes: Sequence[Lesson], reader: Reader) -> Readouts:
    lessons = [*phrases, *episodes]
    parts: list[Part] = [sentence for lesson in lessons for sentence in lesson.parts.sentences]
    parts += [step for lesson in lessons for step in lesson.parts.steps]
    with progress("texts read", len(set(parts))) as tracker:
        readings = reader.read(parts, on_each=tracker.advance)

    # The phrases come first, so that the fit can tell which sentence and step of an episode its finding is about.
    readouts = Readouts(reader.width)
    _fit(readouts, phrases, readings, scales=True)
    _fit(readouts, lessons, readings, scales=False)
    return readouts


def _fit(readouts: Readouts, lessons: Sequence[Lesson], readings: Mapping[Part, Reading], scales: bool) -> None:
    features = readouts.features([lesson.parts for lesson in lessons], readings)
    if scales:
        readouts.scale_to(features)
    rows: dict[tuple[Question, bool], list[int]] = defaultdict(list)
    for row, lesson in enumerate(lessons):
        for question, truth in lesson.truths.items():
            rows[question, truth].append(row)
    taught = {key: torch.tensor(own) for key, own in rows.items()}
    optimiser = torch.optim.LBFGS(
        readouts.parameters(), max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss_with_gradient() -> torch.Tensor:
        """A yes means that the answer is yes somewhere in the lesson, and a no that it is nowhere."""
        optimiser.zero_grad()
        answers = readouts(features)
        loss = torch.zeros(())
        for name, weights in readouts.named_parameters():
            loss = loss + (PENALTY if name.endswith("weight_OF") else UNSCALED_PENALTY) * weights.square().sum()
        for (question, truth), row_N in taught.items():
            log_likelihood = answers[question].log_of_likeliest if truth else answers[question].log_of_none
            loss = loss - log_likelihood(len(lessons))[row_N].sum()
        torch.autograd.backward(loss)
        return loss

    optimiser.step(loss_with_gradient)
