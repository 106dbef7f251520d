# Each target makes the virtual environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3
INSTALL = -m pip install --quiet --disable-pip-version-check

.PHONY: example test test-all test-oldest lint clean

example: .venv/.test
	.venv/bin/python -m unittest --verbose examples.test_first_op

test: .venv/.test
	.venv/bin/python -m unittest discover

# With the slow tests, and PyTorch, JAX, Paddle and Triton. A test that would skip for want of one fails.
test-all: .venv-all/.frameworks
	OPTEST_SLOW_TESTS=1 OPTEST_REQUIRE_FRAMEWORKS=1 .venv-all/bin/python -m unittest discover

# With the lower bounds of the dependencies. These have wheels for Python 3.10 to 3.12.
test-oldest: .venv-oldest/.bounds
	OPTEST_SLOW_TESTS=1 .venv-oldest/bin/python -m unittest discover

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

clean:
	rm -rf .venv .venv-all .venv-oldest build dist *.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

.venv/.test .venv/.lint: .venv/.%: pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --editable '.[$*]'
	touch $@

# PyTorch goes first and by itself, so that no other package chooses its build.
# Triton goes last, in place of any version that came with PyTorch. It has wheels only for Linux.
.venv-all/.frameworks: pyproject.toml Makefile
	test -x .venv-all/bin/pip || $(PYTHON) -m venv .venv-all
	.venv-all/bin/python $(INSTALL) torch==2.13.0
	.venv-all/bin/python $(INSTALL) --editable '.[test,jax,paddle]' expecttest
	.venv-all/bin/python $(INSTALL) --no-deps 'triton==3.9.0; sys_platform == "linux"'
	touch $@

.venv-oldest/.bounds: pyproject.toml
	test -x .venv-oldest/bin/pip || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(INSTALL) --editable '.[test]' \
		$$(sed -n 's/^dependencies = //p' pyproject.toml | tr -d '[]",' | sed 's/>=/==/g')
	touch $@
