"""E2B's Python and JavaScript clients, unmodified, building templates."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from harness import DEV, REPO, need

pytestmark = pytest.mark.usefixtures("e2b_env")

AWKWARD = "a \"b\" \\ 'c' #d"


def test_a_template_with_every_kind_of_step(tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    for name in "src/a.txt", "src/deep/b.txt", "src/skip.py", "it's $odd.sh":
        (tmp_path / name).write_text(f"echo {name[-3:]}\n")
    template = (
        e2b.Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("src/**/*.txt", "texts")
        .copy("it's $odd.sh", "/opt/bin/tool", user="root", mode=0o755)
        .set_envs({"PATH": "/opt/bin:$PATH", "AWKWARD": AWKWARD, "LINES2": "1\n2"})
        .run_cmd("tool > made\n[[ $(whoami) = user ]]")
        .run_cmd("touch /by-root", user="root")
        .set_user("agent")
        .set_workdir("/app")
        .copy("src", ".")
        .set_start_cmd('echo "$USER" > up; exec sleep 600', "test -s up")
    )
    log = []
    e2b.Template.build(template, "kitchen:v1", memory_mb=300, on_build_logs=lambda entry: log.append(entry.message))
    assert any(line.startswith("[5/8] RUN touch /by-root") for line in log)

    with e2b.Sandbox.create("kitchen:v1") as box:
        assert box.get_info().memory_mb == 300
        assert box.commands.run('echo "$AWKWARD|$LINES2"; cat up; tool').stdout == f"{AWKWARD}|1\n2\nagent\n.sh\n"
        files = box.commands.run("find /app /home/user /by-root /opt/bin -type f -printf '%u:%p\n'").stdout.split()
        assert sorted(files) == [
            *(f"agent:/app/{name}" for name in ["a.txt", "deep/b.txt", "skip.py", "up"]),
            "root:/by-root",
            "root:/opt/bin/tool",
            *(f"user:/home/user/{name}" for name in ["made", "texts/a.txt", "texts/deep/b.txt"]),
        ]
        with box.fork()[0] as fork:
            assert [p.tag for p in fork.commands.list()] == ["start_cmd"]

    e2b.Template.assign_tags("kitchen:v1", ["default", "old"])
    e2b.Template.remove_tags("kitchen", "old")
    assert [t.tag for t in e2b.Template.get_tags("kitchen")] == ["default", "v1"]
    assert e2b.Template.get_info("kitchen").template_id in [t.template_id for t in e2b.Template.list().next_items()]
    assert e2b.Template.delete("kitchen")
    assert not e2b.Template.exists("kitchen")


def test_eight_builds_at_once_run_a_step_once(tmp_path):
    (tmp_path / "data").write_text("1")
    dockerfile = 'FROM base\nCOPY data /data\nRUN echo id=$(cat /proc/sys/kernel/random/uuid) | tee /id\nCMD ["bash"]'

    def trial(_):
        template = e2b.Template(file_context_path=tmp_path).from_dockerfile(dockerfile)
        e2b.Template.build(template, "trial")
        with e2b.Sandbox.create("trial") as box:
            return box.files.read("/id")

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(trial, range(8)))) == 1


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda t: t.run_cmd("printf 'no such package'; exit 7"), "(?s)step 1.*status 7.*no such package"),
        (lambda t: t.set_start_cmd("echo crashed; exit 1", "false"), "start command.*crashed"),
    ],
)
def test_a_failed_build_says_why_and_publishes_nothing(client, spoil, cause):
    before = client.images()
    with pytest.raises(e2b.BuildException, match=cause):
        e2b.Template.build(spoil(e2b.Template().from_template("base")), "broken")
    assert not e2b.Template.exists("broken")
    assert client.images() == before


def test_the_javascript_client(server, tmp_path):
    (tmp_path / "node_modules").symlink_to(need(DEV / "js/node_modules"))
    shutil.copy(REPO / "test/e2b-js/client.test.mjs", tmp_path)
    server.run(need(DEV / "js/bin/node"), "client.test.mjs", cwd=tmp_path)
