# conda-forge has what a portable wheel needs, so these targets need no container.
MAMBA ?= $(or $(shell command -v micromamba || command -v mamba || command -v conda),micromamba)
CONDA_CREATE = $(MAMBA) create --quiet --yes --override-channels --channel conda-forge --prefix
TOOLS := build/conda

.PHONY: wheels install-check

wheels: $(TOOLS)/compilers/.made $(TOOLS)/python3.11/.build-tools $(TOOLS)/python3.12/.build-tools
	bash scripts/wheels.sh

# The oldest and the newest Python that the wheels are for.
install-check: wheels $(TOOLS)/python3.14/.made
	$(PYTHON) scripts/install_check.py $(TOOLS)/python3.11/bin/python \
		$(TOOLS)/python3.14/bin/python $(ARGS)

# The wheels hold CUDA 12's runtime, which the drivers for CUDA 12 and 13 both take. 12.8 is the
# first that compiles for sm_100.
$(TOOLS)/compilers/.made:
	$(CONDA_CREATE) $(abspath $(@D)) gxx_linux-64=13 sysroot_linux-64=2.28 cuda-nvcc=12.8 ccache
	touch $@

.PRECIOUS: $(TOOLS)/python%/.made
$(TOOLS)/python%/.made:
	$(CONDA_CREATE) $(abspath $(@D)) python=$* pip
	touch $@

$(TOOLS)/python%/.build-tools: $(TOOLS)/python%/.made pyproject.toml
	$(@D)/bin/python -m pip install --quiet abi3audit auditwheel build \
		$$($(@D)/bin/python scripts/requirements.py build)
	touch $@
