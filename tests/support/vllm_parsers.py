"""Give command lines and request bodies to vLLM's own parsers, in a process that has vLLM on its path.

It reads a JSON list of [route, body], where the route "" stands for a command line, and "env" for variables' names.
Into the file that it is given, it writes what vLLM has against each: a message, or null.
"""

import json
import sys
from pathlib import Path

import vllm.envs
from vllm.config import LoRAConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.structured_output.backend_guidance import validate_guidance_grammar

REQUESTS = {
    "/v1/completions": CompletionRequest,
    "/v1/load_lora_adapter": LoadLoRAAdapterRequest,
    "/v1/unload_lora_adapter": UnloadLoRAAdapterRequest,
}
# As a model's generation config might have them. None may reach a call.
MODELS_OWN_SAMPLING = {"temperature": 0.123, "top_p": 0.123, "top_k": 123, "min_p": 0.123, "repetition_penalty": 1.23}


class Parser(FlexibleArgumentParser):
    def error(self, message):
        raise ValueError(message)


def check_command_line(parser, arguments):
    parsed = parser.parse_args(arguments)
    validate_parsed_serve_args(parsed)
    engine = AsyncEngineArgs.from_cli_args(parsed)
    LoRAConfig(max_lora_rank=engine.max_lora_rank, max_loras=engine.max_loras)


def check_body(route, body):
    kind = REQUESTS[route]
    unknown = body.keys() - kind.model_fields.keys()
    assert not unknown, f"vLLM would ignore {sorted(unknown)}"
    request = kind.model_validate(body)
    if kind is CompletionRequest:
        sampling = request.to_sampling_params(request.max_tokens, MODELS_OWN_SAMPLING)
        leaked = [name for name, value in MODELS_OWN_SAMPLING.items() if getattr(sampling, name) == value]
        assert not leaked, f"vLLM would take {leaked} from the model"
        validate_guidance_grammar(sampling)


def fault(parser, route, body):
    try:
        if route == "env":
            unknown = set(body) - vllm.envs.environment_variables.keys()
            assert not unknown, f"vLLM would ignore {sorted(unknown)}"
        elif route:
            check_body(route, body)
        else:
            check_command_line(parser, body)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    parser = Parser()
    make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    faults = [fault(parser, route, body) for route, body in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps({"version": vllm.__version__, "faults": faults}))
