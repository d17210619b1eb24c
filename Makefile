PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

.PHONY: install demo test lint docs site soak slow-check slurm-check gpu-wheels gpu-check reproduce compat-check compat-oldest compat-newest compat-runtimes

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@# DALI has wheels for some platforms only, and everything else works without it.
	$(INSTALL) --only-binary nvidia-dali-cuda120 --editable ".[dev,dali]" || { $(INSTALL) --editable ".[dev]" && \
		echo "NVIDIA DALI could not be installed here, so data.backend=dali is not available."; }
	@# pip would compile on one core, and the packages' own tests too. Some ship files that are not meant to compile.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib src || true
	touch $@

demo: install
	$(BIN)/python train.py recipe=demo_classify

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal

soak: install
	PYTHONPATH="$(CURDIR)/tests" $(BIN)/python -m support.soak

slow-check: install
	$(BIN)/python -m pytest -m slow

# As root, after: apt-get install iproute2 munge slurm-client slurmctld slurmd
slurm-check: install
	$(BIN)/python -m pytest -m slurm

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/write_keys.py
	$(MAKE) site

site: install
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees --fresh-env . build/docs
	cp build/docs/README.html build/docs/index.html

# For a GPU machine with no network: the wheels that its PyTorch image is likely to lack, for its Python.
WHEELS ?= wheels
GPU_PYTHON ?= 3.12
DOWNLOAD = $(PYTHON) -m pip download --quiet --dest "$(WHEELS)" --find-links "$(WHEELS)" --only-binary :all: \
	--python-version $(GPU_PYTHON) $(foreach tag,_2_28 _2_27 _2_17 2014,--platform manylinux$(tag)_$(or $(GPU_ARCH),x86_64))

gpu-wheels:
	@test ! -e "$(WHEELS)" || { echo "$(WHEELS) exists. Remove it, or name another folder with WHEELS=."; exit 1; }
	@# Hydra's parser has no published wheel.
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir "$(WHEELS)" "antlr4-python3-runtime==4.9.*"
	$(DOWNLOAD) "hydra-core~=1.3.2" "pydantic>=2.11" braceexpand chardet joblib lazy-loader lmdb psutil
	$(DOWNLOAD) --no-deps filelock imagecodecs onnx-ir pi-heif spandrel timm
	@du -sh "$(WHEELS)"

# Changes nothing on the machine: any wheels are unpacked into a temporary folder. PACKAGES names a folder of packages.
gpu-check:
	@site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --target "$$site" "$(WHEELS)"/*.whl &&) \
	PYTHONPATH="$(CURDIR)/src:$$site$(if $(PACKAGES),:$(abspath $(PACKAGES)))$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m benchmarks.gpu.check $(ARGS)

# DATA holds the data sets and repositories that docs/benchmarks.md lists.
reproduce: install
	$(BIN)/python -m benchmarks.published.reproduce "$(or $(DATA),$(error Name the data: make reproduce DATA=FOLDER))" $(ARGS)

# The built wheel, on the oldest Python with the lowest versions that setup.cfg allows, and on the newest with the latest.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
UV ?= $(BIN)/uv
QUICK_TESTS = tests/base/test_internals.py tests/core tests/released tests/data/test_decoding.py tests/data/test_depth.py \
	tests/classification/test_batch_augment.py tests/classification/test_on_device.py tests/networks/test_hub.py \
	tests/super_resolution/test_pixels.py tests/commands/test_export_of_each_task.py

compat-check: compat-oldest compat-newest compat-runtimes
compat-oldest: ENVIRONMENT = --python "$(OLDEST_PYTHON)"
compat-oldest: VERSIONS = --resolution lowest-direct
compat-newest: ENVIRONMENT = --python "$(NEWEST_PYTHON)"
compat-oldest compat-newest: $(if $(filter $(BIN)/%,$(UV)),install)
	rm -rf build/lib build/$@
	$(UV) --quiet venv $(ENVIRONMENT) build/$@
	$(UV) --quiet build --out-dir build/$@/dist
	$(UV) --quiet pip compile --python build/$@ $(VERSIONS) setup.cfg --output-file build/$@/versions.txt > /dev/null
	$(UV) --quiet pip install --python build/$@ --requirement build/$@/versions.txt build/$@/dist/*.whl hypothesis pandas pytest pytest-xdist
	PYTHONPATH=tests build/$@/bin/python -m support.demos
	build/$@/bin/python -m pytest -n 2 --dist worksteal -o pythonpath=tests $(QUICK_TESTS)

# Exports of each task, opened in an old onnxruntime, in OpenCV 4 and in OpenVINO. That onnxruntime needs NumPy 1 and
# Python 3.12 or older, and the newest OpenCV 4 needs NumPy 2, so they cannot share an environment.
compat-runtimes: install
	rm -rf build/$@
	PYTHONPATH=tests $(BIN)/python -m support.other_runtimes write build/$@/exports
	$(UV) --quiet venv --python "$(OLDEST_PYTHON)" build/$@/old
	$(UV) --quiet pip install --python build/$@/old "onnxruntime==1.17.*" "numpy<2" "opencv-python-headless<5"
	build/$@/old/bin/python tests/support/other_runtimes.py check build/$@/exports onnxruntime OpenCV
	$(UV) --quiet venv --python "$(OLDEST_PYTHON)" build/$@/new
	@# With no dependencies, since OpenVINO's would send telemetry.
	$(UV) --quiet pip install --python build/$@/new --no-deps numpy "opencv-python-headless<5" openvino
	build/$@/new/bin/python tests/support/other_runtimes.py check build/$@/exports OpenCV OpenVINO
