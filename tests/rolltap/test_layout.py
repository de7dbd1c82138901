"""The source tree stays easy to find one's way in."""

import graphlib
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import grimp

CHECKOUT = Path(__file__).parents[2]
SOURCE_FOLDERS = [init.parent for init in CHECKOUT.glob("*/__init__.py") if init.parent.name != "rolltap"]


def test_each_source_folder_has_its_link_in_the_package():
    assert {folder.resolve() for folder in SOURCE_FOLDERS} == {
        path.resolve() for path in (CHECKOUT / "rolltap").iterdir() if path.is_symlink()
    }


def test_no_folder_has_more_than_eighteen_modules():
    sizes = Counter(path.parent for folder in [*SOURCE_FOLDERS, CHECKOUT / "rolltap"] for path in folder.rglob("*.py"))
    assert len(sizes) > 40 and {folder: size for folder, size in sizes.items() if size > 18} == {}


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("rolltap", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 400


def test_the_command_tells_its_version(cli):
    assert cli("--version").stdout == f"rolltap {version('rolltap')}\n"


def test_the_quick_tier_names_files_that_exist():
    names = (CHECKOUT / "tests" / "quick.txt").read_text().split()
    assert names and [name for name in names if not (CHECKOUT / name).is_file()] == []
