PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-oldest lint peers gpu-benchmark

demo: .venv/.installed
	$(BIN)/ppl-mlp compare examples/gap.csv --target y --model models/small.toml --test 0.3 \
		--method nuts --method mclmc --method laplace --method svi --method ensemble \
		--baselines --out results

test: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-all: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

# The lowest version of each dependency that pyproject.toml allows, apart from torch.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^    "\([a-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml | grep -v '^torch=' \
		> .venv-oldest/constraints.txt
	grep '^torch=' constraints.txt >> .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/constraints.txt --editable ".[dev]"
	NUMBA_CACHE_DIR=.venv-oldest/numba OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -q -n 2 \
		--dist worksteal -m "not slow"

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The other libraries that the benchmarks run, each in an environment of its own.
peers: .venv/.installed
	$(BIN)/pip install catboost quantile-forest stochtree huggingface_hub
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/pip install jax==0.10.2 numpyro==0.22.0 blackjax==1.7.1
	$(PYTHON) -m venv .venv-onnx
	.venv-onnx/bin/pip install onnxruntime
	$(PYTHON) -m venv .venv-laplace
	.venv-laplace/bin/pip install torch==2.13.0 numpy scipy einops opt_einsum torchmetrics tqdm unfoldNd einconv linear_operator
	.venv-laplace/bin/pip install --no-deps laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1 backpack-for-pytorch asdfghjkl==0.1a4

gpu-benchmark: .venv/.installed
	$(PYTHON) -m venv .venv-jax-gpu
	.venv-jax-gpu/bin/pip install "jax[cuda12]==0.10.2" numpyro==0.22.0 blackjax==1.7.1
	$(BIN)/pytest -q tests/test_device.py
	$(BIN)/python benchmarks/gpu.py

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
