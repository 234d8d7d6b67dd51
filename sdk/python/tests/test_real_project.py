import subprocess

from harness import DEV, need

RIGHT, WRONG = "return itertools.islice(seq, n)\n", "return itertools.islice(seq, n + 1)\n"
# The other tests need the package to be installed, or to have its version.
TESTS = "python3 -m pytest -q toolz/tests/test_itertoolz.py toolz/tests/test_dicttoolz.py toolz/tests/test_recipes.py"


def test_a_real_suite_fails_and_then_passes_after_an_edit(client, tmp_path):
    subprocess.run(
        ["tar", "xf", need(DEV / "toolz.tar.gz"), "--strip-components=1", "--no-same-owner"], cwd=tmp_path, check=True
    )
    source = tmp_path / "toolz/itertoolz.py"
    assert source.read_text().count(RIGHT) == 1
    source.write_text(source.read_text().replace(RIGHT, WRONG))
    client.create_layer("toolz:bug", tmp_path, at="/repo")

    with client.create(layers=["toolz:bug"], workdir="/repo") as box:
        before = box.exec(TESTS, timeout=240)
        assert before.exit_code == 1, before.text
        assert "FAILED toolz/tests/test_itertoolz.py::test_take " in before.text

        box.write("toolz/itertoolz.py", box.read("toolz/itertoolz.py").decode().replace(WRONG, RIGHT))
        after = box.exec(TESTS, timeout=240)
        assert after.ok, after.text

    with client.create(layers=["toolz:bug"]) as fresh:
        assert WRONG.encode() in fresh.read("/repo/toolz/itertoolz.py")
