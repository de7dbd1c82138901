"""Where a head's checkpoints lie, the card that goes with each, and handing one to the gateway."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from rolltap.gateway.confession.head import CARD, HEAD_FORMAT, Card
from rolltap.harness.gateway_client import GatewayClient
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.config import Config
from rolltap.traces.confessions import REQUEST
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.confession.evaluation import HeadEvaluation
from rolltap.trainer.confession.serving import HEAD_FOLDER


@dataclass(frozen=True)
class HeadPublisher:
    config: Config
    checkpoints: Checkpoints
    gateway: GatewayClient
    background: Background
    evaluation: HeadEvaluation

    @property
    def latest(self) -> Path:
        return self.checkpoints.checkpoint(self.checkpoints.state.head.step, "head")

    def serve(self, folder: Path) -> None:
        self.background.wait(self.gateway.publish_head(folder))

    def export(self, checkpoint: Path, version: int) -> Path:
        head = self.checkpoints.export(checkpoint, HEAD_FOLDER)
        self.write_card(head, version, step=self.checkpoints.state.head.step)
        return head

    def write_card(self, folder: Path, version: int, step: int) -> None:
        """Write the card of a head that has taken `step` steps, over the policy's `version`. Read-outs take one."""
        settings = self.config.confession
        card = Card(
            format=HEAD_FORMAT,
            name=f"{self.config.name}/{version}/{step}",
            policy_version=version,
            request=settings.request or REQUEST,
            max_tokens=settings.max_tokens,
            measured=self.evaluation.earned(),
            reads=self.config.model.name if settings.weights == "frozen" and step else None,
            threshold=settings.threshold,
        )
        (folder / CARD).write_bytes(msgspec.json.encode(card))
