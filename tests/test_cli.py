import json
import os
import shlex
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import nbformat
import numpy as np
import pytest
from lab_start import wait_until_listening
from nbclient import NotebookClient

import nbtensor
from nbtensor import cli
from nbtensor.jupyter import doctor, kernel


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The tutorials of a made-up release."""
    folder = tmp_path / "release"
    folder.mkdir()
    (folder / "01.ipynb").write_text("one")
    (folder / "02.ipynb").write_text("two")
    monkeypatch.setattr(cli, "tutorials_folder", lambda: folder)
    return folder


@pytest.fixture
def started(source, tmp_path, monkeypatch):
    """The arguments of each start of JupyterLab, with the command run from a scratch folder."""
    starts = []
    monkeypatch.setattr(cli, "start_jupyterlab", starts.append)
    monkeypatch.chdir(tmp_path)
    return starts


@pytest.fixture
def copies(started, capsys):
    """The default folder, after a first `nbtensor lab`."""
    cli.main(["lab"])
    capsys.readouterr()
    return Path("nbtensor-tutorials")


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != cli.CHECKSUMS}


def test_the_first_start_copies_every_tutorial(copies):
    assert texts(copies) == {"01.ipynb": "one", "02.ipynb": "two"}


@pytest.mark.parametrize(
    ("arguments", "folder", "options"),
    [
        ("", "nbtensor-tutorials", ""),
        ("a/b", "a/b", ""),
        ("--port 9000", "nbtensor-tutorials", "--port 9000"),
        ("mine --no-browser --port=9000", "mine", "--no-browser --port=9000"),
    ],
)
def test_jupyterlab_gets_the_folder_and_only_the_users_options(started, arguments, folder, options):
    cli.main(["lab", *arguments.split()])
    assert started == [[str(Path.cwd() / folder), *options.split()]]
    assert Path(folder, "01.ipynb").is_file()


def test_a_new_release_updates_unedited_copies_and_keeps_edited_ones(source, copies, capsys):
    (copies / "01.ipynb").write_text("my work")
    for name in ("01.ipynb", "02.ipynb", "03.ipynb"):
        (source / name).write_text("new")
    for _ in range(2):  # keeping a file must not record it as unedited
        cli.main(["lab"])
        assert texts(copies) == {"01.ipynb": "my work", "02.ipynb": "new", "03.ipynb": "new"}
    said = capsys.readouterr().out
    assert said.count("kept your 01.ipynb") == 2
    assert said.count("updated 02.ipynb") == said.count("copied 03.ipynb") == 1


@pytest.mark.parametrize("record", [None, b"{", b"[]", b"\xff\xfe\xfd", b'{"01.ipynb": null}'])
def test_without_proof_a_copy_counts_as_edited(source, copies, record):
    (copies / cli.CHECKSUMS).unlink()
    if record:
        (copies / cli.CHECKSUMS).write_bytes(record)
    (source / "01.ipynb").write_text("new")
    cli.main(["lab"])
    assert (copies / "01.ipynb").read_text() == "one"


def test_a_deleted_tutorial_comes_back(copies):
    (copies / "01.ipynb").unlink()
    cli.main(["lab"])
    assert (copies / "01.ipynb").read_text() == "one"


def test_a_folder_or_a_broken_link_under_a_tutorials_name_is_kept(started):
    Path("mine/01.ipynb").mkdir(parents=True)
    Path("mine/02.ipynb").symlink_to("nowhere")
    cli.main(["lab", "mine"])
    assert Path("mine/01.ipynb").is_dir()
    assert Path("mine/02.ipynb").readlink() == Path("nowhere")


def test_a_full_disk_leaves_the_old_copy_whole(source, copies, monkeypatch):
    def write_a_little(path, content):
        path.write_text(content[:1].decode())
        raise OSError(28, "No space left on device")

    (source / "01.ipynb").write_text("new")
    monkeypatch.setattr(Path, "write_bytes", write_a_little)
    with pytest.raises(SystemExit, match="No space left on device"):
        cli.main(["lab"])
    assert texts(copies) == {"01.ipynb": "one", "02.ipynb": "two"}


@pytest.mark.parametrize(("folder", "why"), [("notes", "is a file"), ("notes/a", "ot a directory")])
def test_a_file_in_the_way_is_named(started, folder, why):
    Path("notes").write_text("mine")
    with pytest.raises(SystemExit, match=rf"{folder}: .*{why}.*nbtensor lab DIR"):
        cli.main(["lab", folder])
    assert Path("notes").read_text() == "mine"
    assert not started


def test_a_folder_in_the_place_of_the_checksums_is_named(started):
    Path("mine", cli.CHECKSUMS).mkdir(parents=True)
    with pytest.raises(SystemExit, match=r"checksums\.json is a folder"):
        cli.main(["lab", "mine"])


def test_a_read_only_folder_is_refused(started, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # chmod would not stop root
    with pytest.raises(SystemExit, match="mine: the folder is read-only"):
        cli.main(["lab", "mine"])
    assert not started


def test_without_jupyterlab_it_says_how_to_install_it(started, monkeypatch):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    with pytest.raises(SystemExit) as stop:
        cli.main(["lab"])
    command = shlex.split(str(stop.value).splitlines()[-1])
    assert command == [sys.executable, "-m", "pip", "install", "jupyterlab", "scikit-learn"]
    assert not Path("nbtensor-tutorials").exists()


@pytest.mark.parametrize(
    ("arguments", "status"), [("", 2), ("labb", 2), ("-h", 0), ("lab -h", 0), ("lab a --help", 0)]
)
def test_help_and_mistakes_show_the_usage_and_start_nothing(started, capsys, arguments, status):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments.split())
    assert stop.value.code == status
    assert "usage: nbtensor" in "".join(capsys.readouterr())
    assert not started


@pytest.mark.parametrize(
    "command", [[sys.executable, "-m", "nbtensor"], [Path(sys.executable).with_name("nbtensor")]]
)
def test_version(command):
    said = subprocess.check_output([*command, "--version"], text=True)
    assert said == f"nbtensor {nbtensor.__version__}\n"


@pytest.fixture
def server(tmp_path):
    """What a real `nbtensor lab` says of itself, started with no Jupyter settings of the user's."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("JUPYTER")}
    env |= {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--no-browser", "--allow-root", "--port=0"]  # port 0: any free one
    log = tmp_path / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "nbtensor", "lab", *options],
            cwd=tmp_path,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield wait_until_listening(process, tmp_path / "RUNTIME", log)
    finally:
        process.terminate()
        process.wait(60)


def test_the_real_server_is_on_loopback_and_wants_its_token(server, tmp_path):
    def get(path, token=None):
        connection = HTTPConnection("localhost", server["port"], timeout=60)
        try:
            headers = {"Authorization": f"token {token}"} if token else {}
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()

    assert server["hostname"] in ("localhost", "127.0.0.1")
    assert get("/api/contents")[0] == 403
    assert get("/api/contents", "wrong")[0] == 403

    status, listing = get("/api/contents", server["token"])
    assert status == 200
    tutorials = {path.name for path in Path(__file__).parents[1].glob("notebooks/*.ipynb")}
    assert {entry["name"] for entry in listing["content"]} == tutorials != set()

    _, kernels = get("/api/kernelspecs", server["token"])
    assert kernel.LOADS_EXTENSION in kernels["kernelspecs"]["nbtensor"]["spec"]["argv"]
    assert "python3" in kernels["kernelspecs"]
    assert not [*tmp_path.glob("DATA/kernels/*"), *tmp_path.glob("CONFIG/jupyter*")]


def test_the_offered_kernel_leaves_nothing_behind(monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", "mine")
    with kernel.offered():
        ours, theirs = os.environ["JUPYTER_PATH"].split(os.pathsep)
        assert kernel.python_of(Path(ours, "kernels", "nbtensor")) == sys.executable
    assert theirs == os.environ["JUPYTER_PATH"] == "mine"
    assert not Path(ours).exists()


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The user's Jupyter data folder."""
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    return tmp_path / "data"


def test_the_installed_kernel_adds_the_extension_to_the_users_own(data, tmp_path):
    profile = tmp_path / "ipython" / "profile_default"
    profile.mkdir(parents=True)
    (profile / "ipython_config.py").write_text("c.InteractiveShellApp.extensions = ['autoreload']")
    for _ in range(2):
        cli.main(["install-kernel"])
    cell = nbformat.v4.new_code_cell("%autoreload 0\nimport numpy\nnumpy.eye(2)")
    NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="nbtensor").execute()
    assert "nbt-card" in cell.outputs[-1].data["text/html"]


def test_a_kernel_can_have_another_place_and_name(data, tmp_path):
    cli.main(["install-kernel", "--prefix", str(tmp_path), "--name=Mine", "--display-name=My own"])
    spec = json.loads((tmp_path / "share/jupyter/kernels/mine/kernel.json").read_text())
    assert spec["display_name"] == "My own"
    assert not data.exists()


def test_another_kernel_is_replaced_only_by_force(data):
    theirs = data / "kernels" / "python3" / "kernel.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text('{"argv": ["python"]}')
    with pytest.raises(SystemExit, match="--force"):
        cli.main(["install-kernel", "--name=python3"])
    assert theirs.read_text() == '{"argv": ["python"]}'
    cli.main(["install-kernel", "--name=python3", "--force"])
    assert kernel.python_of(theirs.parent) == sys.executable


@pytest.mark.parametrize("name", ["", "..", "a/b", "my kernel"])
def test_a_bad_kernel_name_is_refused(data, name):
    with pytest.raises(SystemExit, match="cannot name a kernel"):
        cli.main(["install-kernel", f"--name={name}"])
    assert not data.exists()


def test_a_place_that_cannot_be_written_is_named(data):
    data.write_text("a file")
    with pytest.raises(SystemExit, match=r"cannot write to .*data.*--prefix"):
        cli.main(["install-kernel"])


def test_the_doctor_reports_versions_devices_and_the_kernel(data, capsys):
    cli.main(["install-kernel"])
    cli.main(["doctor"])
    said = " ".join(capsys.readouterr().out.split())
    for part in (f"ok numpy {np.__version__}", "ok cpu", "ok native training", "ok kernel"):
        assert part in said
    assert "ready to use" in said


def test_the_doctor_says_what_each_missing_extra_is_for(monkeypatch, capsys):
    def version(name, real=doctor.metadata.version):
        return real("absent-one" if name in ("onnx", "dask") else name)

    monkeypatch.setattr(doctor.metadata, "version", version)
    cli.main(["doctor"])
    said = " ".join(capsys.readouterr().out.split())
    assert "-- onnx not installed (for ONNX files)" in said
    assert "-- dask not installed (for clusters)" in said
    assert "dask[array,distributed]" in said and "ready to use" in said


def test_the_doctor_asks_for_nothing_that_has_no_wheel_here(monkeypatch, capsys):
    wanted = ["numpy>=1", "numpy>=999; sys_platform == 'other'", "llvmlite; os_name == 'other'"]
    monkeypatch.setattr(doctor.metadata, "requires", lambda name: wanted)
    monkeypatch.setattr(doctor.native, "is_available", lambda: False)
    cli.main(["doctor"])
    said = " ".join(capsys.readouterr().out.split())
    assert "-- native training llvmlite has no wheel" in said and "ready to use" in said


def test_the_doctor_tells_faults_from_what_is_optional(monkeypatch, capsys):
    wanted = ["numpy>=999", "absent-one>=1", "absent-two; extra == 'lab'", "x; extra == 'dev'"]
    monkeypatch.setattr(doctor.metadata, "requires", lambda name: wanted)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit) as stop:
        cli.main(["doctor"])
    assert stop.value.code == 1
    verdict, _, mend, _, optional = capsys.readouterr().out.splitlines()[-5:]
    assert verdict == "Not in order: numpy, absent-one, graph layout."
    assert shlex.split(mend)[4:] == ["numpy>=999", "absent-one>=1"]
    assert shlex.split(optional)[4:] == ["absent-two"]
