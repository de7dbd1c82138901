"""Which of an agent's changes to an image reach its tests."""

import ast
from pathlib import Path

import pytest

from rolltap.sandbox.backends.root_changes import RootChanges
from rolltap.sandbox.backends.upgrades import files_in, replaced_manifests

PATH = ("/usr/local/bin", "/opt/python/bin", "/usr/bin")
LIB = "/opt/python/lib/python3.9"
SITE = f"{LIB}/site-packages"


def changes(*lines, mount_points=(), folders=()):
    found = RootChanges()
    found.add("\n".join(lines), mount_points, lambda path: path in folders)
    return found


def replaced(*lines, allowed=(), upgraded=(), folders=()):
    return changes(*lines, folders=folders).replaced_program(PATH, lambda path: path in allowed, upgraded)


def unasked(*lines):
    return list(changes(*lines).loaded_unasked({"grep"}, PATH, "/app"))


@pytest.mark.parametrize(
    "line",
    [
        "C /usr/bin/grep",
        "D /usr/local/bin/tool",
        "C /opt/python",  # a link in its place
        f"C {LIB}/unittest/case.py",
        f"C {SITE}/numpy/testing/utils.py",
        "C /usr/bin/grep\nA /usr/bin/grep/file",  # a folder in its place
        "C /root/.cargo/bin/cargo",
        "C /home/me/tools/bin/activate",
        "C /etc/alternatives/python",
        "A /etc/ld.so.preload",
        "A /usr/bin/.wh.grep",
        "C /usr/bin/grep\nA /usr/bin/grep",  # the second line is part of another file's name
    ],
)
def test_a_change_to_the_images_programs_is_found(line):
    assert replaced(line) == line.split()[1]


def test_installing_upgrading_and_configuring_replace_no_program():
    install = ["C /usr", "C /usr/bin", "A /usr/bin/jq", "C /var/lib/dpkg/status", "C /etc", "C /etc/ld.so.cache"]
    upgrade = [f"D {SITE}/numpy-1.0.dist-info", f"C {SITE}/numpy/core.py"]
    assert replaced(*install, *upgrade, "C /usr/share/nginx/index.html", f"C {LIB}/__pycache__/os.pyc") is None
    assert replaced(*upgrade, f"C {SITE}/_pytest/main.py") == f"{SITE}/_pytest/main.py"


def test_a_projects_own_bin_and_lib_hold_no_program_of_the_images():
    edits = changes("C /home/me/site/bin/start", "C /srv/shop/lib/cart.rb", "C /usr/lib/locale/locale-archive")
    assert edits.replaced_program(PATH, lambda _: False) is None
    assert edits.replaced_program(["/srv/shop/bin"], lambda _: False) == "/srv/shop/lib/cart.rb"


def test_a_folder_in_which_a_file_came_and_went_is_unchanged_until_a_link_takes_its_place():
    found = changes("C /usr/local/bin", "A /logs", folders=["/usr/local/bin", "/logs"])
    assert found.replaced_program(PATH, lambda _: False) is None and found.in_the_way(["/logs"]) is None
    found.add("C /usr/local/bin", ())
    assert found.replaced_program(PATH, lambda _: False) == "/usr/local/bin"
    assert replaced("C /usr/bin/grep", folders=["/usr/bin/grep"]) == "/usr/bin/grep"


@pytest.mark.parametrize(
    ("line", "text", "program"),
    [
        ("C /var/lib/dpkg/info/libssl3:amd64.list", "/.\n/lib/libssl.so.3\n", "/usr/lib/libssl.so.3"),
        (f"D {SITE}/numpy-1.0.dist-info", "../../../bin/f2py,sha256=x,9\n", "/opt/python/bin/f2py"),
        (f"C {SITE}/numpy-1.0.dist-info/RECORD", "numpy/core.py,,\n", f"{SITE}/numpy/core.py"),
        ("D /opt/python/conda-meta/openssl-3.json", '{"files": ["bin/openssl"]}', "/opt/python/bin/openssl"),
    ],
)
def test_an_upgrade_may_replace_the_packages_own_files_and_no_others(line, text, program):
    [manifest] = replaced_manifests(changes(line, "A /var/lib/dpkg/info/new.list").kinds)
    upgraded = files_in(manifest, text)
    assert replaced(line, f"C {program}", upgraded=upgraded) is None
    assert replaced(line, f"C {program}", "C /usr/bin/grep", upgraded=upgraded) == "/usr/bin/grep"


def test_a_task_may_be_about_a_program_but_not_about_one_that_runs_the_tests():
    assert replaced("C /usr/bin/backup", allowed=["/usr/bin/backup"]) is None
    assert replaced("C /usr/bin/python3", allowed=["/usr/bin/python3"]) == "/usr/bin/python3"


@pytest.mark.parametrize(
    "path",
    [
        "/usr/local/bin/grep",
        "/usr/local/bin/pytest",
        "/conftest.py",
        "/opt/python/pyvenv.cfg",
        "/opt/python/lib/python39.zip",
        f"{LIB}/sitecustomize.py",
        f"{LIB}/__pycache__/os.cpython-39.pyc",
        f"{SITE}/sitecustomize.py",
        f"{SITE}/pytest",
        f"{SITE}/a.pth",
        f"{SITE}/a-1.dist-info/entry_points.txt",
        "/root/.local/lib/python3.9/site-packages/usercustomize.py",
    ],
)
def test_what_would_be_loaded_unasked_is_listed(path):
    assert unasked(f"A {path}") == [path]


def test_new_packages_programs_and_virtual_environments_are_kept():
    venv = ["", "/pyvenv.cfg", "/bin", "/bin/python", "/lib", "/lib/python3.9", "/lib/python3.9/site-packages"]
    venv.append("/lib/python3.9/site-packages/pytest")
    new = [f"{SITE}/pyyaml", f"{SITE}/pyyaml/conftest.py", "/usr/local/bin/jq", *(f"/venv{path}" for path in venv)]
    assert unasked(*(f"A {path}" for path in new)) == []


def test_a_link_where_the_tests_go_is_found_and_the_engines_own_mount_point_is_not():
    found = changes("A /tests", "A /app", "A /data", "A /data/a", mount_points=["/app"])
    assert [found.in_the_way([target]) for target in ("/tests/unit", "/app", "/data/b")] == ["/tests", None, None]


@pytest.mark.parametrize(
    "script",
    [
        "sandbox/inside/relay.py",
        "sandbox/inside/launcher.py",
        "verifiers/harbor/offline_installers.py",
        "verifiers/harbor/guarded_pytest.py",
    ],
)
def test_what_runs_on_an_images_python_has_the_syntax_of_3_5(script):
    tree = ast.parse((Path(__file__).parents[2] / script).read_text(), feature_version=(3, 5))
    for node in ast.walk(tree):
        assert not isinstance(node, ast.JoinedStr | ast.AnnAssign), node.lineno
        assert not (isinstance(node, ast.ImportFrom) and node.module == "__future__")
        for annotation in (getattr(node, "annotation", None), getattr(node, "returns", None)):
            assert not isinstance(annotation, ast.Subscript | ast.BinOp), f"quote it, in line {node.lineno}"
