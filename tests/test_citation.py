import tomllib


def test_citation_has_package_version(pytestconfig):
    root = pytestconfig.rootpath
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {version}\n" in (root / "CITATION.cff").read_text()
