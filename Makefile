PYTHON ?= python3

# Real NVIDIA wheels for the loader's tests. They clash, so each set has a folder of its own.
WHEEL_SETS := $(patsubst tests/native/wheels/%.txt,build/wheels/%/installed,$(wildcard tests/native/wheels/*.txt))

# The ends of the supported range. `make test` runs the torch in constraints.txt.
TORCH_oldest := torch==2.11.*
TORCH_newest := torch

.PHONY: demo test test-oldest test-newest lint wheels

demo: .venv-demo/installed
	.venv-demo/bin/polarmesh train

# Three workers keep two cores busy, since many tests wait for a timeout or another process.
# Bytecode is kept, or every rank would compile polarmesh anew.
test: .venv/installed wheels
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venv/bin/pytest -n 3 --dist worksteal $(PYTEST_ARGS)

# Each in a venv of its own. Delete .venv-newest to move on to a later torch.
test-oldest test-newest: test-%: .venv-%/installed wheels
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venv-$*/bin/pytest -n 3 --dist worksteal $(PYTEST_ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

wheels: $(WHEEL_SETS)

build/pip/installed:
	$(PYTHON) -m venv build/pip
	touch $@

build/wheels/%/installed: tests/native/wheels/%.txt | build/pip/installed
	rm -rf $(@D)
	mkdir -p $(@D)
	build/pip/bin/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	touch $@

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -c constraints.txt -e ".[report]"
	touch $@

# timm comes without torchvision, which its models do not use and which fails beside a CPU torch.
.venv/installed: pyproject.toml constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -r requirements-dev.txt
	.venv/bin/pip install --quiet -c constraints.txt --no-deps timm
	touch $@

# torch chooses its own Triton and NCCL. Everything else stays pinned.
.venv-oldest/installed .venv-newest/installed: .venv-%/installed: pyproject.toml constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv-$*
	grep -Ev '^(torch|triton|nvidia-nccl-cu13)==' constraints.txt > .venv-$*/constraints.txt
	.venv-$*/bin/pip install --quiet -c .venv-$*/constraints.txt --upgrade '$(TORCH_$*)'
	.venv-$*/bin/pip install --quiet -c .venv-$*/constraints.txt -r requirements-dev.txt
	.venv-$*/bin/pip install --quiet -c .venv-$*/constraints.txt --no-deps timm
	touch $@
