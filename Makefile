PYTHON ?= python$(shell cat .python-version)
CGAL_PYTHON ?= python3.12
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# The Python of a GPU host, 3.12 or later, with pcclean's dependencies, the train extra, pytest and hypothesis.
GPU_PYTHON ?= python3

# The recipes of the bundled weights: see weights/README.md. Each fine-tunes the file of its name in an earlier commit.
# The full PD-Refiner is the mean of two runs, NAME.1 and NAME.2, which `make -j2` trains side by side.
START_COMMIT_pd-refiner ?= ced607f
START_COMMIT_pd-refiner-fast ?= 666efb3
START_COMMIT_ounet ?= 666efb3
MESHES ?=
TRAIN_DEVICE ?= auto
TRAIN_OPTIONS_pd-refiner.1 ?= pd-refiner --preset default --minutes 100 --batch 8 --rate 0.0003 --seed 51
TRAIN_OPTIONS_pd-refiner.2 ?= pd-refiner --preset default --minutes 98 --batch 8 --rate 0.0003 --seed 52
TRAIN_OPTIONS_pd-refiner-fast ?= pd-refiner --preset fast --minutes 15 --batch 6 --rate 0.0009 --seed 22
TRAIN_OPTIONS_ounet ?= ounet --preset default --minutes 11 --batch 8 --rate 0.0002 --seed 23
RUNS := pd-refiner.1 pd-refiner.2 pd-refiner-fast ounet
# Its arguments: the network, two files in build/weights/, the output directory, and the second file's fraction.
average_weights = $(BIN)/python -m pcclean.training.average $(1) \
	build/weights/$(2).safetensors build/weights/$(3).safetensors $(4)/$(1).safetensors $(5)

.PHONY: demo test lint accuracy bench gpu-check weights

demo: .venv/installed
	$(BIN)/python examples/demo.py demo

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Both need PCCLEAN_DATA, and pdal on PATH: see docs/benchmarks.md.
accuracy: .venv/installed-bench .venv/cgal/installed
	$(BIN)/python benchmarks/surfaces.py
	$(BIN)/python benchmarks/safety.py
	$(BIN)/python benchmarks/outliers.py labelled scans
	$(BIN)/python benchmarks/denoising.py
	$(BIN)/python benchmarks/upsampling.py
	$(BIN)/python benchmarks/normals.py
	$(BIN)/python benchmarks/sensors.py
	$(BIN)/python benchmarks/scans.py
	$(BIN)/python benchmarks/mosaic.py
	$(BIN)/python benchmarks/downsampling.py quality
	$(BIN)/python benchmarks/deliverables.py

bench: .venv/installed-bench .venv/cgal/installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/outliers.py speed
	$(BIN)/python benchmarks/downsampling.py speed
	$(BIN)/python benchmarks/formats.py
	$(BIN)/python benchmarks/metrics.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/scale.py

gpu-check:
	$(GPU_PYTHON) benchmarks/gpu_check.py

# It trains into build/weights/, and replaces the bundled files only when every run has finished.
weights: $(RUNS:%=build/weights/%.trained)
	cp build/weights/pd-refiner-fast.safetensors weights/
	$(call average_weights,pd-refiner,pd-refiner.2,pd-refiner.1,build/weights,0.5)
	$(call average_weights,pd-refiner,pd-refiner.1.start,pd-refiner,weights,1)
	$(call average_weights,ounet,ounet.start,ounet,weights,0.5)
	$(BIN)/python -m pcclean.training.level_selector "$(MESHES)" weights/level-selector.safetensors

build/weights/%.trained: Makefile | .venv/installed-train
	$(if $(MESHES),,$(error set MESHES to the directory of the meshes that weights/README.md lists))
	mkdir -p $(@D)
	git show $(START_COMMIT_$(basename $*)):weights/$(basename $*).safetensors > $(@D)/$*.start.safetensors
	$(BIN)/python -m pcclean train $(TRAIN_OPTIONS_$*) --meshes "$(MESHES)" --device $(TRAIN_DEVICE) \
		--start $(@D)/$*.start.safetensors --output $(@D)/$*.safetensors --overwrite
	touch $@

.PRECIOUS: .venv/installed-%

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

# CGAL has no build for a newer Python, so this peer gets an environment of its own.
.venv/cgal/installed: constraints.txt | $(BIN)/python
	$(CGAL_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt cgal
	touch $@
