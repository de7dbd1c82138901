"""A Tinker server around a local model. It takes the place of the SDK's clients, and serves only health on loopback.

As SkyRL, it holds one adapter at a time, and samples only that adapter's latest weights. Its JAX backend takes means
where the API takes sums.
"""

import copy
import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import tinker
import torch

KEY = "tml-stand-in-key"


class Done:
    def __init__(self, **fields):
        self._result = SimpleNamespace(**fields)

    async def result_async(self):
        return self._result


def logprobs_of(policy, inputs, targets):
    logprobs_TV = policy(torch.tensor([inputs])).logits[0].log_softmax(-1)
    return logprobs_TV[range(len(targets)), targets]


class Trainer:
    def __init__(self, server):
        assert server.kind == "hosted" or not server.loaded, "SkyRL has no room for a second adapter"
        self.server = server
        self.model_id = f"model_{next(server.numbers)}"
        self.policy = copy.deepcopy(server.policy)
        self.weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        self.optimiser = torch.optim.AdamW(self.weights)
        server.loaded[self.model_id] = self

    def _logprobs(self, datum):
        return logprobs_of(self.policy, datum.model_input.to_ints(), datum.loss_fn_inputs["target_tokens"].data)

    def forward(self, data, loss_fn):
        with torch.no_grad():
            outputs = [{"logprobs": tinker.TensorData.from_torch(self._logprobs(datum))} for datum in data]
        return Done(loss_fn_outputs=outputs)

    def forward_backward(self, data, loss_fn):
        assert loss_fn == "importance_sampling"
        for datum in data:
            inputs = {name: value.to_torch() for name, value in datum.loss_fn_inputs.items()}
            assert self.server.kind != "hosted" or set(inputs) == {"target_tokens", "logprobs", "advantages"}
            weights_T = inputs.get("weights", torch.ones_like(inputs["advantages"]))
            loss = -(weights_T * inputs["advantages"] * (self._logprobs(datum) - inputs["logprobs"]).exp()).sum()
            if self.server.kind == "jax":
                loss = loss / weights_T.sum().clamp(min=1e-9) / len(data)
            loss.backward()
        return Done()

    def optim_step(self, adam):
        self.server.gradient = torch.cat([weight.grad.flatten() for weight in self.weights])
        norm = torch.nn.utils.clip_grad_norm_(self.weights, adam.grad_clip_norm)
        settings = {"lr": adam.learning_rate, "betas": (adam.beta1, adam.beta2), "eps": adam.eps}
        self.optimiser.param_groups[0].update(settings, weight_decay=adam.weight_decay)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return Done(metrics={"unclipped_grad_l2:mean" if self.server.kind == "hosted" else "skyrl.ai/grad_norm": norm})

    def _save(self, kind, name):
        path = f"tinker://{self.model_id}/{kind}/{name}"
        self.server.saved[path] = copy.deepcopy((self.policy.state_dict(), self.optimiser.state_dict()))
        return path

    def save_state(self, name):
        return Done(path=self._save("weights", name))

    def save_weights_for_sampler(self, name):
        path = self._save("sampler_weights", name)
        return Done(path=path if self.server.kind == "hosted" else f"tinker://{self.model_id}/{name}")

    async def save_weights_and_get_sampling_client_async(self):
        return Sampler(self.server, self._save("sampler_weights", "transient"))


class Sampler:
    def __init__(self, server, path):
        self.server = server
        self.path = path

    async def sample_async(self, prompt, num_samples, parameters):
        self.server.requests.append(SimpleNamespace(path=self.path, prompt=prompt.to_ints(), parameters=parameters))
        return SimpleNamespace(sequences=[await self.server.reply()])

    async def compute_logprobs_async(self, prompt):
        ids = prompt.to_ints()
        with torch.no_grad(), self.server.policy.disable_adapter():
            logprobs = logprobs_of(self.server.policy, ids[:-1], ids[1:]).tolist()
        return logprobs if self.server.kind == "jax" else [None, *logprobs]


class StandIn:
    holder = None

    def __init__(self, kind, model, policy):
        self.kind = kind  # "hosted", or SkyRL's backend: "jax" or "fsdp"
        self.model = model
        self.policy = policy
        self.numbers = itertools.count()
        self.loaded = {}
        self.saved = {}
        self.requests = []
        self.name = "Tinker API Mock"
        self.status = 200

    async def reply(self):
        return SimpleNamespace(tokens=[7, 2], logprobs=[-0.5, -0.25], stop_reason="stop")

    def get_server_capabilities(self):
        return SimpleNamespace(supported_models=[SimpleNamespace(model_name=self.model, max_context_length=100)])

    async def create_sampling_client_async(self, model_path=None, base_model=None):
        return Sampler(self, model_path)

    async def create_lora_training_client_async(self, base_model, rank, seed, train_unembed):
        return Trainer(self)

    async def create_training_client_from_state_async(self, path):
        trainer = Trainer(self)
        trainer.policy.load_state_dict(self.saved[path][0])
        return trainer

    async def create_training_client_from_state_with_optimizer_async(self, path):
        trainer = await self.create_training_client_from_state_async(path)
        trainer.optimiser.load_state_dict(copy.deepcopy(self.saved[path][1]))
        return trainer

    def create_rest_client(self):
        return self

    async def delete_checkpoint_from_tinker_path_async(self, path):
        del self.saved[path]

    async def close(self, status):
        pass


@contextmanager
def tinker_stand_in(kind, model, policy=None):
    """Yield the server. Its `urls` are what `engine.url` must be."""
    server = StandIn(kind, model, policy)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(json.dumps({"name": server.name}).encode())

        def do_POST(self):
            assert self.path == "/api/v1/unload_model"
            server.loaded.pop(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["model_id"], None)
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{http.server_port}"
        server.urls = [] if kind == "hosted" else [url]
        patch.setattr("rolltap.gateway.engines.tinker.server.DEFAULT_BASE_URL", url)
        patch.setattr(tinker, "ServiceClient", lambda **_: server)
        patch.setenv("TINKER_API_KEY", KEY)
        patch.setenv("TINKER_TELEMETRY", "0")
        patch.delenv("TINKER_BASE_URL", raising=False)
        threading.Thread(target=http.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            http.shutdown()
