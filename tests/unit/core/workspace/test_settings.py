import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.threats import Threat
from hoplite_core.workspace.settings import add_hoplite, parse_duration, read_settings

SIGNS_TOML = '[hoplites.signs]\nsources = ["signs"]\nbudget = "2m"\nthreats = [{ eps = "8/255" }]\n'
FACES_SECTION = {"sources": ['C:\\a "b"\\é'], "threats": [{"norm": "l2", "eps": "0.5"}]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "hoplite.toml"


@pytest.mark.parametrize(("text", "expected_s"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Min", 90)])
def test_parse_duration_with_unit(text, expected_s):
    assert parse_duration(text) == expected_s


@pytest.mark.parametrize("text", ["10", 10, "", "0s", "-5m", "5ms", "soon"])
def test_parse_duration_rejects_invalid_value(text):
    with pytest.raises(UsageError, match=re.escape(repr(text))):
        parse_duration(text)


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_add_hoplite_preserves_comments_and_sections(path, encode):
    path.write_bytes(encode("# Ask Operations first.\n" + SIGNS_TOML))
    add_hoplite(path, "faces", FACES_SECTION)
    signs, faces = read_settings(path).hoplites.values()
    assert signs.budget == 120
    assert signs.threats[0].to_threat() == Threat("linf", 8 / 255)
    assert faces.sources == FACES_SECTION["sources"]
    assert faces.threats[0].to_threat() == Threat("l2", 0.5)
    assert path.read_text().startswith("# Ask Operations first.\n")


def test_template_comments_are_valid_settings(path):
    add_hoplite(path, "faces", FACES_SECTION)
    uncommented_lines = [
        line.removeprefix("# ") if " = " in line or line.startswith("# [") else line
        for line in path.read_text().splitlines()
    ]
    # `given` excludes `size` and `channels`, so they are checked separately.
    path.write_text("\n".join(line for line in uncommented_lines if not line.startswith(("size =", "channels ="))))
    assert read_settings(path).hoplites["signs"].pretrained_directory == "given/signs"
    path.write_text("\n".join(line for line in uncommented_lines if not line.startswith("given =")))
    parsed_settings = read_settings(path)
    assert parsed_settings.hoplites["signs"].size == 32
    assert parsed_settings.bucket.region == "eu-west-1"
    assert parsed_settings.ray.address == "10.0.0.5:6379"


def test_read_settings_maps_stored_keys_to_attributes(path):
    path.write_text('[ray]\npatience = "2m"')
    assert read_settings(path).ray.scheduling_timeout_s == 120
    path.write_text('[ray]\nscheduling_timeout_s = "2m"')
    with pytest.raises(HopliteError, match="scheduling_timeout_s"):
        read_settings(path)


@pytest.mark.parametrize(
    ("text", "expected_fragment"),
    [
        (SIGNS_TOML.replace("budget", "bugdet"), "at hoplites.signs: Unknown setting 'bugdet'. Did you mean 'budget'?"),
        (SIGNS_TOML.replace("hoplites", "hoplite"), "Did you mean 'hoplites'?"),
        (SIGNS_TOML.replace('"8/255"', "8"), "Did you mean 8/255?"),
        (SIGNS_TOML.replace('"8/255"', "8/255"), "at line 4"),
        (SIGNS_TOML.replace('"2m"', "\u201c2m\u201d"), "at line 3, column 10"),
        (SIGNS_TOML.replace("budget =", "budget\u00a0="), "at line 3, column 7"),
        (SIGNS_TOML.replace('["signs"]', r'["C:\Users\me"]'), "write a path with /, or put it in single quotes"),
        (SIGNS_TOML.replace('["signs"]', r'["D:\new\train"]'), r"sources: 'D:\new\train' has a control character"),
        ('[bucket]\nurl = "E:\\"', "write a path with /"),
        ('[bucket]\nurl = "E:\\bucket"', "at bucket.url"),
        ("[gate]\ntolerance = 0,02", "at line 2"),
        (SIGNS_TOML.replace('["signs"]', '"signs"'), "at hoplites.signs.sources: Input should be a valid list"),
        (SIGNS_TOML.replace("hoplites.signs", 'hoplites."../x"'), "'../x'"),
        (SIGNS_TOML + SIGNS_TOML.replace("signs]", "Signs]", 1), "'signs' and 'Signs'"),
        ("[gate]\ntolerance = 2", "at gate.tolerance"),
        ("format = 2", "at format"),
    ],
)
def test_read_settings_locates_invalid_value(path, text, expected_fragment):
    path.write_bytes(text.encode())
    with pytest.raises(HopliteError) as raised:
        read_settings(path)
    assert expected_fragment in str(raised.value)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", " \t\r\n\r\n"]),
    directory=st.text("ab \\\u00e9\u00df\u00f1\u20ac\u2019", min_size=1, max_size=8),
)
def test_read_settings_ignores_unicode_encoding_and_newlines(path, encoding, line_end, directory):
    text = "# Ask Operations first.\n" + SIGNS_TOML.replace('["signs"]', f"['C:\\data{directory}x']")
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    before = read_settings(path).hoplites["signs"]
    add_hoplite(path, "faces", FACES_SECTION)
    assert before.sources == [f"C:\\data{directory}x"]
    assert before.budget == 120
    assert read_settings(path).hoplites["signs"] == before


@pytest.mark.parametrize(
    ("encoding", "directory"), [("cp1252", "Fußgänger"), ("cp1251", "дорожные знаки"), ("cp932", "道路標識の写真")]
)
def test_add_hoplite_in_windows_code_page_preserves_paths_and_comments(path, encoding, directory):
    path.write_bytes(f"# {directory}\r\n{SIGNS_TOML}".replace('"signs"', f'"{directory}"').encode(encoding))
    add_hoplite(path, "faces", FACES_SECTION)
    assert read_settings(path).hoplites["signs"].sources == [directory]
    assert path.read_text(encoding="utf-8").startswith(f"# {directory}\n")


def test_read_settings_warns_about_ambiguous_code_page(path, caplog):
    path.write_bytes(SIGNS_TOML.replace('"signs"', '"猫"').encode("cp932"))
    read_settings(path)
    (message,) = caplog.messages
    assert str(path) in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("quoted", ["\u201c2m\u201d", "\u20182m\u2019", "\u201e2m\u201c", '"2m\u201d'])
def test_read_settings_locates_typographic_quotes(path, encoding, quoted):
    path.write_bytes(SIGNS_TOML.replace('"2m"', quoted).replace("\n", "\r\n").encode(encoding))
    with pytest.raises(HopliteError, match=r"at line 3.*straight quotes"):
        read_settings(path)


def test_read_settings_rejects_binary_file(path):
    path.write_bytes(b"PK\x03\x04" + bytes(range(256)))
    with pytest.raises(HopliteError, match=re.escape(str(path))):
        read_settings(path)
