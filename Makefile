PYTHON ?= python3

# Each environment holds only what its job needs, so `make test` shows that TensorFlow is optional.
MAIN := .venv
INTEGRATION := build/integration-venv
PEERS := build/peers-venv
SERVERS := build/servers
AIRFLOW := build/airflow-venv
# uv finds the Python of .python-version, or downloads it, and shares packages between environments.
UV := build/uv/bin/uv
CREATE_VENV := $(UV) venv -q --clear
INSTALL := $(UV) pip install -q --compile-bytecode
# Each process imports Beam and may compile the kernels, so more than four gain little.
PARALLEL := --numprocesses logical --maxprocesses 4
# An earlier commit that `make bench` times too.
AGAINST ?=
# A version or a path. tfx-bsl has no build for Python 3.14.
PEERS_PYTHON ?= 3.13

.PHONY: install demo test test-integration test-airflow lint fuzz bench bench-options bench-stores proto clean

install: $(MAIN)/.installed

demo: install
	$(MAIN)/bin/python configs/make_demo_data.py demo/data
	$(MAIN)/bin/tfrecast convert --input demo/data --schema configs/schemas/demo.yaml --output demo/out --overwrite
	$(MAIN)/bin/python -c "import duckdb; duckdb.sql(\"FROM 'demo/out/*.parquet' LIMIT 5\").show()"

test: install
	$(MAIN)/bin/pytest -q $(PARALLEL) --dist worksteal --ignore=tests/integration $(ARGS)

# The tests of one file run in one process, since they share servers and installations.
test-integration: $(INTEGRATION)/.installed $(SERVERS)/.installed
	$(INTEGRATION)/bin/pytest -q $(PARALLEL) --dist loadfile --no-loadscope-reorder tests/integration $(ARGS)

test-airflow: install $(AIRFLOW)/.installed
	TFRECAST_AIRFLOW=$(AIRFLOW) $(MAIN)/bin/pytest -q tests/integration/test_airflow.py $(ARGS)

lint: install
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/mypy
	$(MAIN)/bin/lint-imports

fuzz: install
	cd tests && NUMBA_BOUNDSCHECK=1 ../$(MAIN)/bin/python -m support.fuzz $(ARGS)

bench: install $(PEERS)/.installed $(INTEGRATION)/.installed
	$(PEERS)/bin/python -m benchmarks.run --python $(MAIN)/bin/python \
		--tensorflow_python $(INTEGRATION)/bin/python $(if $(AGAINST),--against $(AGAINST)) $(ARGS)

bench-options: install
	$(MAIN)/bin/python -m benchmarks.option_costs $(ARGS)

bench-stores: $(INTEGRATION)/.installed $(SERVERS)/.installed
	PYTHONPATH=tests $(INTEGRATION)/bin/python -m benchmarks.stores $(ARGS)

proto: install
	$(MAIN)/bin/python -m grpc_tools.protoc -Itfrecast/codec --descriptor_set_out=tfrecast/codec/example.desc example.proto

clean:
	rm -rf $(MAIN) build demo *.egg-info

$(UV):
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install -q --only-binary :all: uv

# An editable install does not compile the project's bytecode, so compileall does.
$(MAIN)/.installed: setup.py .python-version | $(UV)
	$(CREATE_VENV) $(MAIN)
	$(INSTALL) --python $(MAIN) --only-binary :all: --no-binary tfrecast -e '.[test,tfmd]'
	$(MAIN)/bin/python -m compileall -q tfrecast pipelines transforms
	touch $@

# Some test dependencies, such as PySpark, publish no wheel.
$(INTEGRATION)/.installed: setup.py .python-version | $(UV)
	$(CREATE_VENV) $(INTEGRATION)
	$(INSTALL) --python $(INTEGRATION) -e '.[test,integration,aws,azure,dask,gcp]'
	touch $@

# MinIO and Azurite, for the tests of S3 and Azure.
$(SERVERS)/.installed:
	micromamba create -q -y -p $(abspath $(SERVERS))/conda --override-channels -c conda-forge minio-server
	npm install --silent --prefix $(SERVERS)/npm azurite@3
	touch $@

$(AIRFLOW)/.installed: .python-version | $(UV)
	$(CREATE_VENV) $(AIRFLOW)
	$(INSTALL) --python $(AIRFLOW) apache-airflow apache-airflow-providers-apache-beam apache-airflow-providers-google
	touch $@

$(PEERS)/.installed: benchmarks/requirements.txt | $(UV)
	$(CREATE_VENV) --seed --python $(PEERS_PYTHON) $(PEERS)
	$(INSTALL) --python $(PEERS) -r benchmarks/requirements.txt
	touch $@
