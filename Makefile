PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
PAPER_METHODS := joint continual-ft lora layered-lora lwf zscl moe-adapters construct-vl zaf ema-lora \
	lora+antidote layered-lora+antidote moe-adapters+antidote construct-vl+antidote

.PHONY: demo test install gpu-check slurm-check kill-check

demo: $(INSTALLED)
	$(BIN)/clbench demo

# The tests fork, which CUDA does not survive, so those that need a GPU belong to gpu-check.
test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist worksteal

install: $(INSTALLED)

gpu-check: $(INSTALLED)
	$(BIN)/clbench doctor --device cuda
	$(BIN)/pytest -k "test_gpu or cuda and not test_isolation"
	$(BIN)/python scripts/gpu_busy.py
	$(BIN)/clbench speed --method eval $(PAPER_METHODS) --rounds 2 --out runs/gpu-speed

# As root, with Debian's slurm-wlm, munge and iproute2.
slurm-check: $(INSTALLED)
	unshare --net --uts --pid --fork --kill-child --mount-proc $(BIN)/python scripts/slurm_check.py

kill-check: $(INSTALLED)
	$(BIN)/python scripts/kill_check.py "$$(mktemp -d)"

$(INSTALLED): setup.cfg pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
