# Each target sets up what it needs, in .venv. Only Python 3.11+ and make must be there.
# Tests start many processes, which would each compile the sources again.
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow lint reference install-check clean

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	mkdir -p build/demo
	$(BIN)/python examples/networks.py resnet18 build/demo/resnet18.onnx
	$(BIN)/accc build/demo/resnet18.onnx -o build/demo/out
	$(BIN)/accc run build/demo/out
	$(BIN)/accc check build/demo/out --model build/demo/resnet18.onnx

test: $(READY)
	$(BIN)/lit --succinct --verbose --no-progress-bar tests/lit
	$(PYTEST) -m 'not slow'

test-slow: $(READY)
	$(PYTEST) -m slow

# mypy and import-linter must see compiler/ and runtime/ as one package, as the wheel has them.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -R compiler build/lint/accc && cp -R runtime build/lint/accc/runtime
	MYPYPATH=build/lint $(BIN)/mypy -p accc
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

reference: $(READY)
	mkdir -p build && $(BIN)/python docs/reference.py >build/reference.md
	mv build/reference.md docs/reference.md

install-check: $(READY)
	bash .ci/install-check $(abspath $(BIN))/python

clean:
	rm -rf build *.egg-info
