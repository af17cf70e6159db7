# Every target sets up what it needs in .venv.
PYTHON ?= python3
PEER_PYTHON ?= python3.12
BIN := $(CURDIR)/.venv/bin
MIN_PYTHON := $(shell cat .python-version)
supports_min_python = $(shell $(1) -c "import sys; print(sys.version_info[:2] >= tuple(map(int, '$(MIN_PYTHON)'.split('.'))))" 2>/dev/null)

ifeq ($(wildcard .venv/bin/python),)
ifneq ($(call supports_min_python,$(PYTHON)),True)
$(error landslide-lsm needs Python $(MIN_PYTHON) or later, so install it and run make with PYTHON=python$(MIN_PYTHON))
endif
else ifneq ($(call supports_min_python,.venv/bin/python),True)
$(error landslide-lsm needs Python $(MIN_PYTHON) or later and .venv has an older one, so delete .venv and run make again)
endif

export PATH := $(BIN):$(PATH)

.PHONY: demo test test-fast lint in-sync export lab docs reports bench libraries accuracy

demo: .venv/has-package
	$(BIN)/lsm demo --out demo

# Two workers fill two cores, so BLAS and OpenMP threads would only spin. Subprocesses share the cached bytecode.
test test-fast: export OMP_NUM_THREADS = 1
test test-fast: export OPENBLAS_NUM_THREADS = 1
test test-fast: export PYTHONDONTWRITEBYTECODE =
# A file stays on one worker, with its fixtures. In alphabetical order the last files are short, so both end together.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
FAST_TESTS := $(wildcard tests/test_inputs_*.py) \
	$(patsubst %,tests/test_%.py,docstrings download examples factors hydrology links)

# mypy uses one core, so it runs beside the notebooks.
test: lint
	$(BIN)/mypy & $(BIN)/nbdev-test --n-workers 2 && wait $$!
	$(PYTEST)

test-fast: lint
	$(PYTEST) $(FAST_TESTS)

lint: in-sync
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# Exports afresh in a scratch folder, so that a stale module shows too, and no work of yours is touched.
in-sync: .venv/has-dev
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cp -r nbs pyproject.toml "$$scratch" && \
	(cd "$$scratch" && nbdev-clean && nbdev-export) && \
	for folder in nbs landslide_lsm; do \
	  diff -ru -x __pycache__ -x .ipynb_checkpoints $$folder "$$scratch/$$folder" || { echo "Run make export."; exit 1; }; \
	done

export: .venv/has-dev
	$(BIN)/ruff format -q .
	find landslide_lsm -name '*.py' -delete
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

lab: .venv/has-lab
	$(BIN)/jupyter lab nbs/index.ipynb

# Needs Quarto on PATH, and says how to get it.
docs: .venv/has-package
	$(BIN)/python docs/build_site.py

reports: .venv/has-package
	$(BIN)/python reports/regenerate.py

# Some machines pin OpenBLAS to older kernels, which would slow the peers and us unequally.
bench: .venv/has-bench .venv/flowpy .venv/onnxruntime
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/speed.py $(PARTS)

libraries: .venv/has-bench
	$(BIN)/python benchmarks/libraries.py $(PARTS)

accuracy: .venv/has-bench .venv/flowpy
	$(BIN)/python benchmarks/accuracy.py $(PARTS)

# Two peers have no build for Python 3.15, so each has an environment of its own: com4FlowPy for runout, and
# ONNX Runtime for DADRCNN. AvaFrame, which holds com4FlowPy, needs a numpy whose last builds are for 3.12.
.venv/flowpy: PEER_REQUIREMENTS = avaframe==2.2.1 numba
.venv/onnxruntime: PEER_REQUIREMENTS = onnxruntime==1.32.0
.venv/flowpy .venv/onnxruntime: | .venv/bin/python
	$(PEER_PYTHON) -m venv $@ && $@/bin/pip install -q $(PEER_REQUIREMENTS) || { rm -rf $@; exit 1; }

.venv/bin/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/has-%
.venv/has-%: settings.ini setup.py constraints.txt | .venv/bin/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".$(if $(filter package,$*),,[$*])"
	touch $@
