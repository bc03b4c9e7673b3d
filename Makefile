PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: setup adapt demo docs test test-quick test-lowest lint test-gpu gpu-report format

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt tools/install.sh tools/system_packages.sh
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	PYTHON=$(BIN)/python tools/install.sh dev
	touch $@

# The main job: adapt DINOv2-small, and export it for transformers. DATA says on which images.
DATA ?= data.source=demo data.sensitive=tint data.label=digit data.image_size=56
OUT ?= runs/adapt
adapt: setup
	$(BIN)/ccl train images-adapt $(DATA) out=$(OUT)/run
	$(BIN)/ccl export $(OUT)/run --out $(OUT)/fairer --format transformers

# The runs go side by side, since starting Python takes them longer than training does.
demo: setup
	@echo "Training SimCLR, CCL and CCL with alignment on the tinted digits; each prints when it is done."
	@$(MAKE) --no-print-directory --jobs 3 --output-sync demo-simclr demo-ccl demo-ccl-align
	$(BIN)/ccl compare demo --methods simclr,ccl,ccl-align --seeds 1

demo-%:
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		ccl_dist/train.py demo method=$* train.threads=1 eval.report=false

# The manual as a site with search. A broken link fails it.
docs: setup
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site
	cp site/README.html site/index.html

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Three workers keep two cores busy, since the tests of SLURM and of lost ranks mostly wait.
test: lint docs
	tools/system_packages.sh slurmctld slurmd slurm-client munge iproute2 chromium texlive-latex-recommended || true
	$(BIN)/pytest -n 3 --dist loadgroup -m "not cuda" --durations 8

# The tests that start no process, and take little time on small made-up data.
SMALL := -q -m "not (slow or cuda or ffcv or slurm or browser or tex or real_data)"

# Of those, the maths, the config, the reading of tables and a step of each method. They take under a minute.
QUICK := \
	tests/constraints/test_bounds.py \
	$(addprefix tests/core/test_,config.py errors.py) \
	$(addprefix tests/data/test_,decoding.py sampler.py views.py) \
	$(addprefix tests/methods/test_,baselines.py clustering.py dependence.py every_method.py) \
	$(addprefix tests/metrics/test_,classification.py clustering.py robustness.py) \
	$(addprefix tests/nn/test_,alignment.py bounds.py clusters.py contrastive.py) \
	$(addprefix tests/tables/test_,checks.py dataset.py formats.py splits.py typed_tables.py)
test-quick: setup
	$(BIN)/pytest -n 2 --dist worksteal $(SMALL) $(QUICK)

# All the small tests, on the lowest version of each dependency that pyproject.toml allows.
# One stored sample is left out, since the later scikit-learn that pickled it is needed to use it.
LOWEST ?= .venv-lowest
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml >$(LOWEST)/floors.txt
	$(LOWEST)/bin/pip install --constraint $(LOWEST)/floors.txt --editable '.[dev]'
	$(LOWEST)/bin/pytest -n 2 --dist worksteal $(SMALL) -k 'not linear.joblib'

# Needs the test tools, but no FFCV or network. It takes .venv if there is one, and otherwise the active Python.
test-gpu:
	$(PYTHON) -m pytest -m cuda -rs

# The same needs. It writes gpu-report.md in under 9 minutes; ARGS=--rehearse tries it on a CPU.
gpu-report:
	$(PYTHON) -m tools.gpu_report $(ARGS)

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
