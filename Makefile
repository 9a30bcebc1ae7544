PYTHON ?= python3
# MLServer needs a Python below 3.13.
PEERS_PYTHON ?= $(PYTHON)
BIN := .venv/bin
OLDEST_GRPCIO = $(shell sed -n 's/.*"grpcio>=\([0-9.]*\),.*/\1/p' pyproject.toml)
XDIST_OPTIONS := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Without cached bytecode, each of the tests' subprocesses compiles the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo clients test test-minimum test-oldest-grpcio lint docs bench figures

demo: .venv/product
	$(BIN)/rulewood demo

# tritonclient, MLServer, the KServe client and, with npm, the Node.js client. Without them, their tests skip.
clients: .venv-clients/kserve .venv-clients/node/installed

test: .venv/tools
	$(BIN)/pytest $(XDIST_OPTIONS)

# The tests against the lowest version that pyproject.toml allows for each dependency.
test-minimum: .venv-minimum/minimum
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-minimum/kernels .venv-minimum/bin/pytest $(XDIST_OPTIONS) $(ONLY)

# The gRPC server uses a private interface of grpcio, so its tests also run on the lowest allowed version.
test-oldest-grpcio: .venv/tools .venv-grpcio/installed
	PYTHONPATH=$(CURDIR)/.venv-grpcio $(BIN)/python -c 'import grpc; assert grpc.__version__ == "$(OLDEST_GRPCIO).0"'
	PYTHONPATH=$(CURDIR)/.venv-grpcio $(BIN)/pytest -k 'not sampled and not process_exit' tests/service/security \
		$(addprefix tests/service/transports/,test_completion_queue.py test_grpc_loop.py test_health.py)

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/tools
	$(BIN)/python docs/generate_reference.py

# For some topics only: make bench ONLY="growing mbr"
bench: .venv/tools .venv-peers/peers .venv-triton/triton
	$(BIN)/python -m benchmarks $(ONLY)

# Writes each topic's last run into docs/benchmarks.md and its chart.
figures: .venv-peers/peers
	.venv-peers/bin/python -m benchmarks.publish

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/product

.venv-grpcio/installed: pyproject.toml | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) \
		$(addsuffix ==$(OLDEST_GRPCIO).0,grpcio grpcio-health-checking grpcio-reflection)
	touch $@

.venv-minimum/minimum: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip compile --quiet --python $(@D) --resolution lowest-direct --no-deps --output-file $(@D)/minimum.txt \
		--extra postgres --extra mysql --extra sklearn --extra dask --extra readstat --extra otel pyproject.toml >/dev/null
	$(@D)/bin/uv pip install --quiet --python $(@D) --constraint $(@D)/minimum.txt --editable '.[dev]'
	touch $@

.venv-peers/bin/pip .venv-triton/bin/pip .venv-clients/bin/pip:
	$(PEERS_PYTHON) -m venv $(@:/bin/pip=)

.venv-peers/peers: benchmarks/peers.txt | .venv-peers/bin/pip
.venv-triton/triton: benchmarks/triton.txt | .venv-triton/bin/pip
.venv-clients/clients: tests/service/clients.txt | .venv-clients/bin/pip

# uv, because pip gives up on resolving MLServer's requirements.
.venv-peers/peers .venv-triton/triton .venv-clients/clients:
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --requirement $^
	touch $@

.venv-clients/kserve: .venv-clients/clients
	$(@D)/bin/uv pip install --quiet --python $(@D) --no-deps 'kserve>=0.21,<0.22'
	touch $@

.venv-clients/node/installed: tests/service/package.json | .venv-clients/bin/pip
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-package-lock --ignore-scripts --no-audit --no-fund --loglevel error
	touch $@
