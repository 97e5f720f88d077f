PYTHON ?= python3
BIN := .venv/bin
STUBS := client/maskd_client/_proto

.PHONY: install demo test test-gpu test-packaging soak lint bench proto check-proto pin

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	@$(BIN)/maskd generate --model HuggingFaceTB/SmolLM2-135M-Instruct --color always \
		--schema examples/person.json \
		"Extract the person as JSON. Aiko Tanaka, a married teacher aged 28, has her home in Osaka."

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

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
	$(BIN)/buf lint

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
