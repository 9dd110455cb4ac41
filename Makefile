PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt constraints.txt $(wildcard packaging/* csrc/*.* csrc/*/*.* csrc/*/*/*.*)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
GPU_PYTHON_VERSION ?= 3.12

# Many tests start a process, which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-quick lint gpu-check gpu-wheels test-avx512-emulated

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/snugfit compress $(DEMO_MODEL) demo-output --group-size 64 --overwrite
	$(BIN)/snugfit run demo-output "Why is the sky blue? Answer briefly." --max-tokens 100

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-quick: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m "not (slow or download or browser or qemu or gpu)"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the torch and triton that $(PYTHON) has. It needs no network, but scikit-build-core and pybind11 to build with.
# It ends within 10 minutes.
gpu-check: export PYTHONPATH := build/gpu-check:$(PYTHONPATH)
gpu-check: DEADLINE := $(shell expr $$(date +%s) + 570)
gpu-check:
	$(PYTHON) -m pip install -q --upgrade --no-index --no-deps --no-compile --no-build-isolation \
		--target build/gpu-check . $(wildcard wheels/*.whl)
	timeout 330 $(PYTHON) benchmarks/gpu.py; status=$$?; \
		$(PYTHON) -m tests.gpu_check --until $(DEADLINE) && exit $$status

# For gpu-check on a machine with no network: what snugfit needs, less the large packages that such a machine has.
gpu-wheels: $(BIN)/pip
	$(BIN)/python benchmarks/gpu_wheels.py $(GPU_PYTHON_VERSION)

# For machines with only AVX2. Needs SIMDe's headers. The next make target builds the real kernels again.
test-avx512-emulated: .venv/.installed-dev
	rm -f .venv/.installed .venv/.installed-dev
	$(BIN)/pip install --no-deps -Ccmake.define.SNUGFIT_EMULATE_AVX512=ON -e .
	$(BIN)/pytest tests/kernels/test_kernels.py tests/kernels/test_gguf_types.py tests/architectures/test_families.py -k avx512

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.installed-dev: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
