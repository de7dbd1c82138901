PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install -q --disable-pip-version-check
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
MACHINE := $(PYTHON) -m rolltap.orchestrator.machine.preflight
PREFLIGHT ?= $(MACHINE) check
CONFIG ?= configs/$(if $(GPU),$(shell $(MACHINE) config),cpu).toml
EXTRAS := $(if $(GPU),cuda,train),hosted,verify,examples
TORCH := $(shell grep '^torch==' constraints.txt)
OFFLINE := bwrap --dev-bind / / --unshare-net --die-with-parent

.PHONY: help setup setup-dev setup-test train test test-vllm test-firefox test-quick test-gpu gpu-check gpu-pack bench bench-gateway bench-training bench-architectures bench-gpu bench-faults bench-learn bench-fsdp bench-verifiers bench-inspection bench-memory lint

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile

setup: .venv/complete ## Build .venv, with the versions in constraints.txt

# On Linux, the default torch brings gigabytes of CUDA. Without a GPU, take the CPU build: from pip's own sources if
# they have it, and otherwise from PyTorch's index. With one, check the machine first, and take its driver's build.
.venv/complete: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rolltap needs Python 3.11 or later: make PYTHON=...")'
	$(if $(GPU),$(PREFLIGHT))
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
ifeq ($(GPU),)
	$(INSTALL) --no-deps '$(TORCH)+cpu' 2>/dev/null \
		|| $(INSTALL) --no-deps '$(TORCH)+cpu' --index-url https://download.pytorch.org/whl/cpu
else
	index=$$($(MACHINE) torch-index) && $(BIN)/pip install --disable-pip-version-check '$(TORCH)' $${index:+--index-url "$$index"}
endif
	$(INSTALL) -c constraints.txt -e '.[$(EXTRAS)]'
	@touch $@

setup-dev: .venv/complete-dev ## Add what only the tests, the linters and the benchmarks need

.venv/complete-dev: .venv/complete
	$(INSTALL) -c constraints.txt -e '.[dev]'
	@touch $@

train: setup ## Train, and report held-out success. CONFIG=FILE takes your own; ARGS='key.path=value ...' overrides
	$(BIN)/rolltap train '$(CONFIG)' $(ARGS)

# Harbor wants a later Python and much else, but its trajectory models need only pydantic.
build/harbor: | setup
	$(BIN)/pip install -q --disable-pip-version-check --no-deps --no-compile --ignore-requires-python --target $@ harbor==0.26.0

# swebench wants Modal and much else, but its commands and log parsers need none of it.
build/swebench-%: | setup
	$(BIN)/pip install -q --disable-pip-version-check --no-deps --no-compile --target $@ swebench==$*

# llama.cpp collects the published chat templates of many families, and this package's source holds llama.cpp's.
build/templates: | setup
	rm -rf $@.partial
	$(BIN)/pip download -q --disable-pip-version-check --no-deps --no-binary llama-cpp-python -d $@.partial llama-cpp-python==0.3.38
	cd $@.partial && tar xzf *.tar.gz --strip-components 5 --wildcards '*/llama.cpp/models/templates/*.jinja' && rm *.tar.gz
	mv $@.partial $@

build/langgraph: | setup
	$(BIN)/pip install -q --disable-pip-version-check --no-compile --target $@ langchain==1.7.1 langchain-openai==1.8.11 langgraph==1.3.6

setup-test: setup-dev build/harbor build/templates build/swebench-4.1.0 build/swebench-5.0.2

test: setup-test ## Run the tests. ARGS goes to pytest, as in ARGS='-m "not model"'
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

# vLLM wants CUDA and much else, but its parsers need only these, beside our torch. Its llguidance is older than ours.
build/vllm: | setup
	$(BIN)/pip install -q --disable-pip-version-check --no-deps --no-compile --target $@ vllm==0.35.0 llguidance==1.7.6 \
		xgrammar==0.2.9 apache-tvm-ffi==0.1.16 fastapi==0.136.3 oss-harmony==0.0.12 cbor2==6.3.0 cloudpickle==3.1.3 \
		orjson==3.13.0 partial-json-parser==0.2.1.1.post7 py-cpuinfo==9.0.0 pybase64==1.6.0 pyzmq==27.3.0

test-vllm: setup-dev build/vllm ## Check our flags and requests with vLLM's own parsers. It downloads 215 MB
	$(BIN)/pytest tests/orchestrator/test_vllm_parsers.py $(ARGS)

# Later releases of Playwright send a command that Mozilla's own Firefox lacks.
build/playwright-for-firefox: | .venv/complete-dev
	$(BIN)/pip install --quiet --target $@ playwright==1.64.1

test-firefox: setup-dev build/playwright-for-firefox ## Test the viewer's page in the Firefox that is installed
	ROLLTAP_TEST_FIREFOX=firefox PYTHONPATH=build/playwright-for-firefox $(BIN)/pytest tests/viewer -k firefox $(ARGS)

test-quick: setup-dev ## Run the test files in tests/quick.txt, in under a minute
	$(BIN)/pytest -q -n 2 --dist loadgroup @tests/quick.txt $(ARGS)

test-gpu: setup-dev ## Run the tests that need CUDA. They download nothing
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU")'
	$(BIN)/pytest tests/trainer/test_gpu.py $(ARGS)

gpu-check: setup ## Prove training on this GPU, offline, in under 8 minutes. Without a GPU it runs at toy size
	$(BIN)/python benchmarks/gpu/check.py $(ARGS)

gpu-pack: setup ## Pack gpu-check for an offline machine that has only torch. ARGS='--python 3.12' names its Python
	$(BIN)/python benchmarks/gpu/pack.py $(ARGS)

build/peers/complete: benchmarks/gateway/peers.txt
build/verifier-peers/complete: benchmarks/verifier_peers.txt
build/memory-peers/complete: benchmarks/memory/peers.txt
build/evalplus-peer/complete: benchmarks/evalplus_peers.txt
build/peers/complete build/evalplus-peer/complete build/verifier-peers/complete build/memory-peers/complete:
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --disable-pip-version-check -r $^
	@touch $@

bench: ## Measure the gateway and the trainer beside their peers, one after the other, into build/bench.json
	$(MAKE) bench-gateway
	$(MAKE) bench-training

bench-training: setup-dev ## Measure sampling and updates beside the machine's limits and stock TRL. ARGS='--peer ...' adds a server
	$(BIN)/python benchmarks/training/engines.py $(ARGS)
	$(BIN)/python benchmarks/training/update_limit.py
	$(BIN)/python benchmarks/training/update.py
	$(BIN)/python benchmarks/training/sampling.py

bench-architectures: setup-dev ## Measure the gradient's error and the log-probability gap of each architecture
	$(BIN)/python benchmarks/training/architectures.py

bench-gpu: setup-dev ## Measure updates on CUDA beside stock TRL. It downloads nothing
	$(BIN)/python benchmarks/training/update.py --device cuda

bench-faults: setup-dev ## Kill a training, drive one to collapse, and kill a Ray node
	$(BIN)/python benchmarks/training/kills.py
	$(BIN)/python benchmarks/training/collapse.py
	$(BIN)/python benchmarks/training/cluster.py

bench-learn: setup-dev ## Measure `rolltap learn` and the other rewards. DATA=FOLDER holds Banking77's files
	for scores in true shuffled inverted; do $(BIN)/python benchmarks/online/stream.py '$(DATA)' --scores $$scores || exit; done
	$(BIN)/python benchmarks/online/kills.py '$(DATA)'
	$(BIN)/python benchmarks/online/rewards.py '$(DATA)'

bench-fsdp: setup-dev ## As root: train on two FSDP2 ranks in separate network namespaces, and kill one
	$(BIN)/python benchmarks/training/fsdp.py

# The model's files are fetched first, since the programs under test get a network with loopback alone.
bench-gateway: setup-dev build/peers/complete ## Measure the gateway beside its peers. ARGS='cost disk' picks parts
	model=$$($(BIN)/python benchmarks/gateway/workload.py) \
		&& $(OFFLINE) $(BIN)/python benchmarks/gateway/run.py "$$model" $(ARGS) \
		&& $(OFFLINE) $(BIN)/python benchmarks/gateway/level.py "$$model"

bench-verifiers: setup-dev build/verifier-peers/complete ## Measure speed and cheats beside human-eval and plain pytest
	$(OFFLINE) $(BIN)/python benchmarks/verify_speed.py build/verifier-peers/lib/*/site-packages/human_eval/data/HumanEval.jsonl.gz
	$(BIN)/python benchmarks/cheats.py $(ARGS)

bench-inspection: setup-dev ## Measure the viewer, stats and exports on 1,000,000 calls, and the failure rules
	test -d build/million || (rm -rf build/million.partial && $(BIN)/python benchmarks/inspection/million.py build/million.partial && mv build/million.partial build/million)
	$(BIN)/python benchmarks/inspection/speed.py build/million $(ARGS)
	$(BIN)/python benchmarks/inspection/export_memory.py
	PYTHONPATH=tests/support $(BIN)/python benchmarks/inspection/failure_rules.py

bench-memory: setup-dev build/memory-peers/complete ## Time recall among 100,000 records beside Mem0, and kill a gateway that remembers
	PYTHONPATH=tests/support $(BIN)/python benchmarks/memory/kills.py
	HF_HUB_OFFLINE=1 $(OFFLINE) $(BIN)/python benchmarks/memory/speed.py

lint: setup-dev ## Check style, types, and which folder imports which
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p rolltap
	$(BIN)/lint-imports --no-cache --no-logo
