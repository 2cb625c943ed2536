"""The Makefile's environment, the uv bootstrap and the pins. Installers are replaced by fakes."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

REPOSITORY_ROOT = Path(__file__).parents[1]
PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
PROJECT_METADATA = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]

# Like pyenv's shim, this script fails in a directory whose .python-version is not installed.
FAKE_PYTHON = """
[ -e .python-version ] && exit 127
[ "$3" = --version ] && exit 0
while [ "$1" != --target ]; do shift; done
mkdir -p "$2/bin" && printf '#!/bin/sh\\necho bootstrapped "$@"' > "$2/bin/uv" && chmod +x "$2/bin/uv"
"""


def write_script(script_file, body):
    script_file.parent.mkdir(parents=True, exist_ok=True)
    script_file.write_text(f"#!/bin/sh\n{body}\n")
    script_file.chmod(0o755)


def run_command(checkout_directory, *command):
    """Run `command` in `checkout_directory` with `fakes/` first on PATH; return the completed process."""
    environment = {"PATH": f"{checkout_directory / 'fakes'}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(command, cwd=checkout_directory, env=environment, capture_output=True, text=True)


def create_installed_environment(checkout_directory, python_body):
    write_script(checkout_directory / ".venv" / "bin" / "python", python_body)
    for name in ("pyvenv.cfg", ".product", ".tools"):
        (checkout_directory / ".venv" / name).touch()


@pytest.fixture
def checkout_directory(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt", "scripts/uv"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("target", ["demo", "test"])
def test_installed_environment_is_used_without_uv(checkout_directory, target):
    create_installed_environment(checkout_directory, f"echo {PYTHON_VERSION}")
    [command] = run_command(checkout_directory, "make", "--dry-run", target).stdout.splitlines()
    assert command.startswith(".venv/bin/")


@pytest.mark.parametrize("target", ["demo", "test", "install"])
@pytest.mark.parametrize("python_body", ["echo 3.11", "exit 127"], ids=["wrong-version", "broken"])
def test_environment_with_wrong_interpreter_is_replaced(checkout_directory, target, python_body):
    create_installed_environment(checkout_directory, python_body)
    create_command, install_command, *_ = run_command(
        checkout_directory, "make", "--dry-run", target
    ).stdout.splitlines()
    assert "venv --clear" in create_command
    assert f"--python {PYTHON_VERSION} " in create_command
    assert "pip install" in install_command


def test_uv_on_path_is_preferred(checkout_directory):
    write_script(checkout_directory / "fakes" / "uv", 'echo system "$@"')
    assert run_command(checkout_directory, "scripts/uv", "venv").stdout == "system venv\n"
    assert not (checkout_directory / ".uv").exists()


def test_uv_is_bootstrapped_once_when_pyenv_lacks_python_version(checkout_directory):
    write_script(checkout_directory / "fakes" / "uv", "exit 127")
    for python_body in (FAKE_PYTHON, "exit 1"):
        write_script(checkout_directory / "fakes" / "python3", python_body)
        assert run_command(checkout_directory, "scripts/uv", "venv").stdout == "bootstrapped venv\n"


def test_bootstrap_without_uv_or_python_fails_with_install_hint(checkout_directory):
    for name in ("uv", "python3"):
        write_script(checkout_directory / "fakes" / name, "exit 127")
    process = run_command(checkout_directory, "scripts/uv", "venv")
    assert process.returncode == 1
    assert "Put uv on PATH" in process.stderr


def test_requires_python_allows_only_supported_versions():
    versions = ["3.11.9", "3.12.0", f"{PYTHON_VERSION}.0", "3.15.0"]
    assert list(SpecifierSet(PROJECT_METADATA["requires-python"]).filter(versions)) == versions[1:3]


def test_constraints_pin_every_dependency_within_its_bounds():
    lines = [
        line
        for line in (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines()
        if not line.startswith("#")
    ]
    pins = {pin.name: pin for pin in map(Requirement, lines)}  # an option such as --index-url does not parse
    assert not any(pin.url for pin in pins.values())
    for dependency_group in (
        PROJECT_METADATA["dependencies"],
        *PROJECT_METADATA["optional-dependencies"].values(),
    ):
        for requirement in map(Requirement, dependency_group):
            [specifier] = pins[requirement.name].specifier
            assert specifier.operator == "=="
            assert specifier.version in requirement.specifier
