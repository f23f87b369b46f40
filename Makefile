PYTHON ?= python3

# Real NVIDIA wheels for the loader's tests. They clash, so each set has a folder of its own.
WHEEL_SETS := $(patsubst tests/native/wheels/%.txt,build/wheels/%/installed,$(wildcard tests/native/wheels/*.txt))

.PHONY: demo test lint wheels

demo: .venv-demo/installed
	.venv-demo/bin/polarmesh train

# Two workers with a thread each. Bytecode is kept, or every rank would compile polarmesh anew.
test: .venv/installed wheels
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venv/bin/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

wheels: $(WHEEL_SETS)

build/wheels/%/installed: tests/native/wheels/%.txt | .venv/installed
	rm -rf $(@D)
	mkdir -p $(@D)
	.venv/bin/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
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
