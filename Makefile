# Every target sets up .venv with what it needs.
#
#   make demo [MODEL=path] [TIME=15]                  time models beside ONNX Runtime: untuned, tuned, with open sizes and in int8
#   make test                                         run the tests
#   make test-systems                                 run the slow ones, many of which need other programs
#   make test-lowest                                  run the main job on the lowest versions that Strop allows
#   make test-wine                                    run a few tests with Windows's Python, under Wine
#   make soak-wine                                    run all tests of the API and the command line there
#   make soak [SOAK=20]                               run them with that many times the random draws
#   make soak-faults                                  kill the tuner 60 times, ten of them over SSH, and watch memory over 20,000 trials
#   make soak-sizes                                   run 2,000 random graphs with open sizes, here and on emulated Arm, and 400 in narrow precisions
#   make conformance                                  run all of ONNX's node cases
#   make docs                                         build the manual as a site with search, in build/site
#   make references                                   write the pages on commands, Python and operators from the code
#   make lint                                         check style, types and layers
#   make lint-workflows                               check GitHub's workflows and the shell scripts; needs micromamba
#   make bench MODELS=folder [TIME=60] [THREADS=1,2]  tune each model and compare it with the peers
#   make figures MODELS=folder [OPTIONS=...]          measure every headline figure, and write it into the manual
#   make env                                          install the development tools and every peer
#   make clean                                        remove what the above made, except .venv
#
# PYTHON=path chooses the interpreter for a new .venv.

# Recipes read these from the environment, so that neither make nor the shell interprets a path.
override MODEL := $(value MODEL)
override MODELS := $(value MODELS)
override OPTIONS := $(value OPTIONS)
override TIME := $(value TIME)
override THREADS := $(value THREADS)
override SOAK := $(value SOAK)
override PYTHON := $(value PYTHON)
export MODEL MODELS OPTIONS TIME THREADS SOAK PYTHON

PY := .venv/bin/python
INSTALL := $(PY) -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
LINTERS := build/linters
LOWEST := build/lowest
INSTALL_LOWEST := $(LOWEST)/bin/pip install --quiet --disable-pip-version-check --no-compile -c $(LOWEST)/versions.txt
WINE_TESTS := $(addprefix tests/,cli ort records report runtime system tuning faults/test_kills.py test_files.py test_main_job.py)
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null

.PHONY: demo test test-systems test-lowest wine test-wine soak-wine soak soak-faults soak-sizes conformance docs references lint lint-workflows bench figures env clean has-models bytecode
.NOTPARALLEL:

demo: bytecode
	@$(PY) scripts/demo.py --model="$$MODEL" --time="$${TIME:-15}"

test: .venv/.has-tools bytecode
	$(PY) -m pytest -n 2 -m "not system"

test-systems: .venv/.has-systems bytecode
	$(PY) -m pytest -n 2 -m "system and not soak" --ignore tests/test_main_job.py --ignore tests/export/test_windows.py

# Strop is installed as a user would, in a new environment. OpenVINO goes without its usage reporting, as below.
# Bytecode is written on first use, which is much quicker than compiling every package.
test-lowest: | .venv/bin/pip
	rm -rf $(LOWEST) build/lib
	$(PY) -m venv $(LOWEST)
	$(PY) scripts/lowest_versions.py > $(LOWEST)/versions.txt
	grep -v '^openvino==' $(LOWEST)/versions.txt > $(LOWEST)/with-dependencies.txt
	$(INSTALL_LOWEST) --requirement $(LOWEST)/with-dependencies.txt . pytest pytest-xdist
	$(INSTALL_LOWEST) --no-deps openvino
	env -u PYTHONDONTWRITEBYTECODE $(LOWEST)/bin/python -m pytest -n 2 tests/test_main_job.py tests/frontends/test_hub.py

# Wine, Windows's Python and its packages, in build/wine.
wine: .venv/.has-systems
	scripts/wine.sh --set-up

# The programs that use DLLs are built here, and only run under Wine.
test-wine: wine
	trap 'scripts/wine.sh --stop' EXIT; \
	$(PY) -m pytest tests/export/test_windows.py & \
	scripts/wine.sh -m pytest -m wine $$(grep -rl --include '*.py' pytest.mark.wine tests); \
	status=$$?; wait $$! && exit $$status

soak-wine: wine
	trap 'scripts/wine.sh --stop' EXIT; scripts/wine.sh -m pytest -n 2 -m "not soak" $(WINE_TESTS)

soak: .venv/.has-tools bytecode
	STROP_SOAK="$${SOAK:-20}" $(PY) -m pytest -n 2 -m "not system"

soak-faults: .venv/.has-tools bytecode
	STROP_SOAK=10 $(PY) -m pytest tests/faults/test_kills.py tests/faults/test_memory.py tests/devices/test_all_together.py

soak-sizes: .venv/.has-tools bytecode
	STROP_SOAK=200 $(PY) -m pytest -n 2 tests/graph/test_open_models.py tests/devices/test_neon.py -k a_random_graph
	STROP_SOAK=100 $(PY) -m pytest -n 2 tests/graph/test_random_precisions.py

conformance: bytecode
	$(PY) benchmarks/conformance.py --jobs 2

# The theme would print a notice on MkDocs 2, which constraints.txt keeps out.
docs: .venv/.has-docs
	NO_MKDOCS_2_WARNING=1 $(PY) -m mkdocs build
	@echo "To read and search it, run: $(PY) -m http.server --bind 127.0.0.1 --directory build/site"

references: .venv/.has-strop
	$(PY) scripts/write_references.py

lint: .venv/.has-tools .venv/.has-docs
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy src benchmarks scripts
	$(PY) -m mypy --platform win32 --cache-dir .mypy_cache/windows src/strop/system
	$(PY) .venv/bin/lint-imports

# actionlint also gives each workflow's commands to shellcheck.
lint-workflows: $(LINTERS)/bin/actionlint
	$(LINTERS)/bin/actionlint -shellcheck $(LINTERS)/bin/shellcheck .github/workflows/*.yml
	$(LINTERS)/bin/shellcheck .ci/run scripts/*.sh

$(LINTERS)/bin/actionlint:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, which fetches actionlint and shellcheck." >&2; exit 2; }
	micromamba create --quiet --yes --prefix "$$PWD/$(LINTERS)" --override-channels --channel conda-forge actionlint shellcheck

bench: has-models .venv/.has-openvino bytecode
	@$(PY) benchmarks/compare.py --time "$${TIME:-60}" --threads "$${THREADS:-1,2}" -- "$$MODELS"

figures: has-models .venv/.has-openvino bytecode
	@$(PY) benchmarks/headline.py $$OPTIONS -- "$$MODELS"

has-models:
	@test -n "$$MODELS" || { echo "Say where the models are: make $(MAKECMDGOALS) MODELS=folder" >&2; exit 2; }

# Under PYTHONDONTWRITEBYTECODE, every worker would compile each module that is new or has been edited.
bytecode: .venv/.has-strop
	@$(PY) -m compileall -q src

env: .venv/.has-systems .venv/.has-openvino .venv/.has-ncnn bytecode

clean:
	rm -rf build dist .mypy_cache .pytest_cache .ruff_cache .import_linter_cache
	find src tests benchmarks scripts examples -name __pycache__ -prune -exec rm -rf {} +

# pip is the last thing that venv installs, so a half-made environment is made again.
.venv/bin/pip:
	@if [ -n "$$PYTHON" ]; then set -- "$$PYTHON"; else set -- python3 python3.13 python3.12 python3.11; fi; \
	for python; do \
		"$$python" $(NEW_ENOUGH) || continue; \
		echo "Creating .venv with $$python" >&2; \
		"$$python" -m venv .venv && exit; \
		echo "Could not create .venv. On Debian and Ubuntu, install python3-venv." >&2; exit 1; \
	done; \
	echo "Strop needs Python 3.11 or newer, but $$1 is $$("$$1" -V 2>&1 | grep '^Python' || echo missing)." >&2; \
	echo "Install a newer one, or name it: make PYTHON=/path/to/python3.11" >&2; exit 1

.venv/.has-strop: pyproject.toml constraints.txt | .venv/bin/pip
	@echo "Installing Strop and ONNX Runtime" >&2
	@$(INSTALL) --editable . onnxruntime
	@touch $@

.venv/.has-tools: .venv/.has-strop
	@echo "Installing the development tools" >&2
	@$(INSTALL) --editable '.[dev]'
	@touch $@

.venv/.has-docs: .venv/.has-strop
	@echo "Installing MkDocs" >&2
	@$(INSTALL) --editable '.[docs]'
	@touch $@

# magika and RapidOCR are run with Strop swapped in. RapidOCR asks for the build of OpenCV that needs libGL, and works
# with the one that does not. On Linux, PyPI's PyTorch brings CUDA. To get the build without it, set
# PIP_EXTRA_INDEX_URL to the index for processors that PyTorch's installation guide names.
.venv/.has-systems: .venv/.has-tools .venv/.has-docs
	@echo "Installing the optional parts" >&2
	@$(INSTALL) --editable '.[cluster,cross,opencl,torch,webgpu]' cryptography playwright tokenizers
	@$(INSTALL) magika opencv-python-headless pyclipper shapely six
	@$(INSTALL) --no-deps rapidocr-onnxruntime
	@touch $@

# Besides NumPy, OpenVINO depends only on its usage reporting, and works without it.
.venv/.has-openvino: .venv/.has-strop
	@echo "Installing OpenVINO" >&2
	@$(INSTALL) --no-deps openvino
	@touch $@

# Only their native code is used, which needs neither PyTorch nor their other dependencies.
.venv/.has-ncnn: .venv/.has-strop
	@echo "Installing ncnn and its converter" >&2
	@$(INSTALL) --no-deps ncnn pnnx
	@touch $@
