PYTHON ?= python3
BIN := .venv/bin
STUBS := client/maskd_client/_wire/proto
RELEASED_PROTO := proto/released.binpb

# uv installs no bytecode, and each process of an engine would compile thousands of files again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-gpu test-packaging soak lint bench proto check-proto surface pin
.PHONY: test-engines test-vllm-server test-vllm-core test-tool-formats test-sglang test-llama-cpp test-mlx
.PHONY: test-vllm-current test-sglang-server bench-vllm bench-sglang bench-serving test-deploy

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	@$(BIN)/maskd generate --model HuggingFaceTB/SmolLM2-135M-Instruct --color always \
		--schema examples/person.json \
		"Extract the person as JSON. Aiko Tanaka, a married teacher aged 28, has her home in Osaka."

# Two test processes fill two cores, so torch gets one thread in each.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow

ENGINES := .venv-engines
ENGINE_TESTS := -m pytest --confcutdir tests/engines --timeout 600 -W ignore -p no:cacheprovider
SGLANG_TESTS := PYTHONPATH=$(ENGINES)/vllm/sglang $(ENGINES)/vllm/bin/python $(ENGINE_TESTS)

$(ENGINES)/%/.installed: tests/engines/environments/%.txt scripts/engine_environment.sh client/pyproject.toml | install
	scripts/engine_environment.sh $*

test-engines: test-llama-cpp test-mlx test-vllm-server test-vllm-current test-vllm-core
test-engines: test-tool-formats test-sglang test-sglang-server

test-vllm-server: $(ENGINES)/vllm/.installed
	$(ENGINES)/vllm/bin/python $(ENGINE_TESTS) tests/engines/test_vllm_server.py

test-vllm-current: $(ENGINES)/vllm/.installed
	$(ENGINES)/vllm/bin/python $(ENGINE_TESTS) \
		tests/engines/test_vllm_readme.py tests/engines/test_vllm_migration.py

VLLM_CORE := $(patsubst %,tests/engines/test_vllm_%.py,setup modes front_end requests engine)

test-vllm-core: $(ENGINES)/vllm/.installed
	$(ENGINES)/vllm/bin/python $(ENGINE_TESTS) $(VLLM_CORE)
	PYTHONPATH=$(ENGINES)/vllm/current TRITON_INTERPRET=1 \
		$(ENGINES)/vllm/bin/python $(ENGINE_TESTS) $(VLLM_CORE)

test-tool-formats: $(ENGINES)/vllm/.installed
	PYTHONPATH=$(ENGINES)/vllm/current:$(ENGINES)/vllm/sglang $(ENGINES)/vllm/bin/python \
		$(ENGINE_TESTS) tests/engines/test_tool_formats.py
	PYTHONPATH=$(ENGINES)/vllm/current $(ENGINES)/vllm/bin/python \
		$(ENGINE_TESTS) tests/engines/test_vllm_parsers.py

test-sglang: $(ENGINES)/vllm/.installed
	$(SGLANG_TESTS) tests/engines/test_sglang.py tests/engines/test_sglang_drafts.py \
		tests/engines/test_sglang_parsers.py

test-sglang-server: $(ENGINES)/vllm/.installed
	$(SGLANG_TESTS) tests/engines/test_sglang_server.py

test-llama-cpp: $(ENGINES)/llama-cpp/.installed
	$(ENGINES)/llama-cpp/bin/python $(ENGINE_TESTS) tests/engines/test_llama_cpp.py

test-mlx: $(ENGINES)/mlx/.installed
	$(ENGINES)/mlx/bin/python $(ENGINE_TESTS) tests/engines/test_mlx_lm.py

bench-vllm: $(ENGINES)/vllm/.installed
	$(ENGINES)/vllm/bin/python $(ENGINE_TESTS) --capture no tests/engines/bench_vllm.py

bench-sglang: $(ENGINES)/vllm/.installed
	$(SGLANG_TESTS) --capture no tests/engines/bench_sglang.py

# TRAFFIC names a file that benchmarks/serving/traffic.py wrote. ARGS=--help lists the options.
bench-serving: $(ENGINES)/vllm/.installed
	@$(BIN)/python -m benchmarks.serving $(ENGINES)/vllm $(if $(TRAFFIC),--traffic $(TRAFFIC)) $(ARGS)

test-deploy: install
	scripts/deploy_tools.sh
	PATH="$(CURDIR)/.venv-deploy/bin:$$PATH" $(BIN)/pytest -m deploy --timeout 900 --capture tee-sys tests/deploy

soak: install
	$(BIN)/pytest -m soak --capture no

# Needs a CUDA build of torch, and CuPy: see docs/gpu.md.
test-gpu: install
	$(BIN)/pytest -m gpu

test-packaging: install
	$(BIN)/pytest -m packaging

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint
	$(BIN)/buf breaking --against $(RELEASED_PROTO)

# Records an addition to what is public. A breaking change to the protocol stops it.
surface: install
	$(BIN)/buf breaking --against $(RELEASED_PROTO)
	$(BIN)/buf build --exclude-source-info --output $(RELEASED_PROTO)
	$(BIN)/python tests/surface.py > tests/surface.txt

bench: install
	$(BIN)/maskd bench

# Stubs import only on a protobuf as new as their generator, so that gets its own environment.
.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.71.0 protobuf==5.29.6 mypy-protobuf==3.6.0
	touch $@

proto: .venv-proto/.installed
	scripts/generate_stubs.sh .venv-proto $(STUBS)

check-proto: .venv-proto/.installed
	scripts/generate_stubs.sh .venv-proto .venv-proto/stubs
	diff -r -x __pycache__ $(STUBS) .venv-proto/stubs || { echo "Run make proto."; exit 1; }

# Records the versions in .venv. torch loses its build suffix, so that any build will do.
pin:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
