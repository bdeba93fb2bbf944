import re
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.daemon.config import ConfigFile, load_config
from edge_agent.daemon.toml_edit import edit_toml
from edge_agent.errors import UserError
from tests.helpers.agent import EVERYTHING, LEFT

DOCS = Path(__file__).parents[2] / "docs"
COMMENTED = """\
# The north stand.
version = 1

[cameras.main]
source = "usb://0"  # by the stairs

# Agreed with the fire officer.
[cameras.main.zones.pit]
points = [[0, 0], [1, 0], [1, 1]]
area_m2 = 20  # measured in May

# The way out.
[cameras.main.zones.exit]
points = [[0, 0], [1, 1], [0, 1]]

# Ask IT before changing this.
[web]
port = 9000
"""
CAMERA = '[cameras.main]\nsource = "usb://0"\n'
ZONE = CAMERA + "[cameras.main.zones.pit]\npoints = "


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(COMMENTED)
    return path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[web]\nprot = 1", "web: unknown key `prot`; did you mean `port`?"),
        ("[web]\nport = 70000", "web.port: Input should be less than"),
        ("version = 2\nnew_key = 1", "version 2 is newer than this program; upgrade"),
        ('[mqtt]\nhost = "broker:1883"', "mqtt.host: give only a name"),
        ('[mqtt]\nhost = "broker"\nprefix = "a/#"', "mqtt.prefix: write a topic"),
        ('[[cameras]]\nsource = "usb://0"', "a table such as [cameras.gate]"),
        ('[cameras."../x"]\nsource = "usb://0"', "use up to 40 letters"),
        ("[cameras.main]", "cameras.main.source: Field required"),
        (ZONE + "[[0, 0], [640, 0], [0, 480]]", "zones.pit.points.1: x and y run from 0 to 1"),
        (ZONE + "[[0, 0], [1, 1], [1, 0], [0, 1]]", "crosses itself"),
        (ZONE + f"{LEFT}\narea_m2 = 0", "zones.pit.area_m2"),
        (CAMERA + "alerts.density = [5, 4]", "alerts.density: give up to three rising"),
        pytest.param(
            "".join(CAMERA.replace("main", f"c{n}") for n in range(17)),
            "17 cameras exceed the limit of 16 for one device; move 1",
            id="17-cameras",
        ),
        pytest.param(
            "".join([CAMERA, *(f"zones.z{n}.points = {LEFT}\n" for n in range(33))]),
            "zones: the limit is 32 entries",
            id="33-zones",
        ),
        ("port = ", "not valid TOML"),
    ],
)
def test_invalid_value_names_its_key_and_the_remedy(path, text, message):
    path.write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(path)


def test_paths_are_relative_to_the_file(path):
    path.write_text('state_dir = "s"\n[cameras.a]\nsource = "a.mp4"\npassword_file = "secret"')
    config = load_config(path)
    assert config.state_dir == path.parent / "s"
    assert config.cameras["a"].source == str(path.parent / "a.mp4")
    assert config.cameras["a"].password_file == path.parent / "secret"


def test_another_source_does_not_inherit_the_login(path):
    path.write_text('[cameras.a]\nsource = "rtsp://127.0.0.1"\nusername = "me"\npassword = "x"')
    assert (
        ConfigFile(path, source="rtsp://127.0.0.2").load().cameras["a"].build_url()
        == "rtsp://127.0.0.2"
    )


def test_edit_changes_only_its_own_line(path):
    table = {"points": [[0, 0], [1, 0], [1, 1]], "area_m2": 25}
    ConfigFile(path).edit_table(["cameras", "main", "zones", "pit"], table)
    assert path.read_text() == COMMENTED.replace("= 20", "= 25")


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["zones", "lines"]),
            st.sampled_from(["pit", "exit", "new"]),
            st.none() | st.fixed_dictionaries({"label": st.text(max_size=8)}),
            st.booleans(),
        ),
        max_size=8,
    ),
    st.sampled_from(
        [
            COMMENTED,
            COMMENTED.replace("[web]\nport = 9000", "[web]\n[cameras.main.lines.pit]\nlabel = 'x'"),
            CAMERA + "zones = { pit = { label = 'x' } }\n# Ask IT before changing this.\n[web]\n",
            CAMERA + "zones.pit.label = 'x'\n# Ask IT before changing this.\n[web]",
        ]
    ),
)
def test_any_edits_of_any_layout_keep_comments_above_their_tables(edits, original):
    text = original
    for kind, name, table, nested in edits:
        if table and nested:
            table = table | {"points": LEFT, "alerts": {"count": [1]}}
        text, values = edit_toml(text, ["cameras", "main", kind, name], table, "test")
        assert values["cameras"]["main"].get(kind, {}).get(name) == table
    assert "# Ask IT before changing this.\n[web]" in text
    assert re.findall("^#.*", text, re.MULTILINE) == re.findall("^#.*", original, re.MULTILINE)


def test_edit_preserves_manual_edits_file_mode_and_symlink(path):
    link = path.with_name("link.toml")
    link.symlink_to(path)
    file = ConfigFile(link, web={"port": 1})
    file.load()
    path.write_text(COMMENTED.replace("9000", "9001"))
    path.chmod(0o640)
    file.edit_table(["cameras", "main", "zones", "all"], {"points": EVERYTHING})
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert load_config(path).web.port == 9001
    assert list(load_config(path).cameras["main"].zones) == ["pit", "exit", "all"]


def test_refused_edit_leaves_the_file_unchanged(path):
    with pytest.raises(UserError):
        ConfigFile(path).edit_table(["cameras", "main", "zones", "pit"], {"points": []})
    assert path.read_text() == COMMENTED


def test_source_without_config_saves_zones_and_omits_password(tmp_path, monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path))
    file = ConfigFile.for_source("rtsp://me:hunter2@127.0.0.1/a")
    (name,) = file.load().cameras
    file.edit_table(["cameras", name, "zones", "all"], {"points": EVERYTHING})
    assert "hunter2" not in file.path.read_text()
    assert ConfigFile.for_source("rtsp://me:new@127.0.0.1/a").load().cameras[name].zones
    assert name not in ConfigFile.for_source("rtsp://127.0.0.1/b").load().cameras


@pytest.mark.parametrize(
    "page",
    [
        "configuration.md",
        "operating.md",
        "mqtt.md",
        "http.md",
        "notifications.md",
        "incidents.md",
        "site.md",
        "areas.md",
    ],
)
def test_documented_examples_are_valid(path, page):
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        values = tomlkit.parse(example).unwrap()
        for camera in values.get("cameras", {}).values():
            camera.setdefault("source", "usb://0")
        path.write_text(tomlkit.dumps(values))
        assert load_config(path).version == 1
