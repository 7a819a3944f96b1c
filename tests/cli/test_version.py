from pathlib import Path

from programs import invoke

import pdxfer


def test_the_command_and_the_changelog_have_the_version_of_the_package():
    result = invoke("--version")
    assert (result.exit_code, result.stdout) == (0, f"pdxfer {pdxfer.__version__}\n")
    changelog = Path(__file__).parents[2] / "CHANGELOG.md"
    assert f"\n## {pdxfer.__version__}\n" in changelog.read_text()
