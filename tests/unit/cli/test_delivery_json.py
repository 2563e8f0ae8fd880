"""The keys of the `--json` output of the licensing, publishing and consumer commands."""

from tests.support.delivery import NAME, RED_IMAGE, Provider, run_cli

STATUS_KEYS = ["name", "installed", "latest", "state"]
ROOT_KEYS = ["root", "expires", "threshold", "offline", "keys"]


def run_json(*arguments):
    return run_cli(*arguments, "--json").json


def test_json_output_preserves_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOPLITE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HOPLITE_WORKSPACE", raising=False)
    Provider.create(tmp_path / "hoplite-workspace").publish_release()
    RED_IMAGE.save(tmp_path / "red.png")
    public_key = run_json("keygen")["public_key"]
    (tmp_path / "grants.csv").write_text(f"consumer,public_key,hoplites\nacme,{public_key},{NAME}\n")

    grant = run_json("grant", "acme", public_key, NAME, "--out", "acme.json")
    assert list(grant) == ["consumer", "granted", "invitation", "expires"]
    assert list(run_json("grant-all", "grants.csv", "--out", "invitations")["invitations"]) == ["acme"]
    assert list(run_json("notify", "acme", "--off")) == ["consumer", "addresses"]
    (licence,) = run_json("licences")["licences"]
    assert list(licence) == ["consumer", "name", "state", "until", "addresses", "notices_owed", "public_key"]

    assert list(run_json("subscribe", "acme.json")) == ["bucket", "public_key"]
    for command in ("pull", "status", "pin", "unpin"):
        assert list(run_json(command, NAME)["hoplites"][0]) == STATUS_KEYS
    (item,) = run_json("list")["hoplites"]
    assert list(item) == [*STATUS_KEYS, "licensed", "listed", "until", "manifest", "releases"]
    output = run_json("predict", NAME, "red.png")
    assert list(output) == ["name", "release", "predictions"]
    assert list(output["predictions"][0]) == ["path", "label", "confidence", "suspicious", "suspicion"]
    assert list(run_json("uninstall", NAME)["hoplites"][0]) == STATUS_KEYS

    assert list(run_json("publish")) == ["notices_delivered", "invitation"]
    take_over = run_json("publish", "--take-over")["take_over"]
    assert list(take_over) == ["withdrawn", "discarded", "revoked", "granted", "removed", "latest"]
    assert list(run_json("revoke", "acme")) == ["consumer", "revoked"]
    assert list(run_json("withdraw", NAME, "1")) == ["name", "withdrawn", "latest"]
    for command in ("show", "renew", "rotate"):
        assert list(run_json("keys", command)) == ROOT_KEYS
