"""setup.cfg names every package that ckptctl imports, and requires none that it does not."""

import ast
import configparser
import re
import sys

from tests.support import ROOT

# Where a module's name is not its package's.
PACKAGES = {
    "google.protobuf": "protobuf",
    "azure.core": "azure-core",
    "azure.storage": "azure-storage-blob",
}
STORES_AND_CLUSTERS = ("s3", "gcs", "azure", "dask")


def declared(section, *keys):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = [line for key in keys for line in setup[section][key].split()]
    return {re.match(r"[\w-]+", line)[0] for line in lines}


def imported(nodes):
    """The packages that these nodes of each module import."""
    modules = set()
    for path in (ROOT / "ckptctl").rglob("*.py"):
        for node in nodes(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    names = [module.split(".") for module in modules]
    return {
        PACKAGES.get(".".join(name[:2]), name[0].replace("_", "-"))
        for name in names
        if name[0] not in {"ckptctl", *sys.stdlib_module_names}
    }


def test_the_core_install_is_what_we_import_less_the_extras():
    extras = declared("options.extras_require", *STORES_AND_CLUSTERS)
    assert imported(ast.walk) - extras == declared("options", "install_requires")


def test_no_module_needs_an_extra_to_load():
    assert imported(lambda module: module.body) <= declared("options", "install_requires")
