"""Alerts to operators, and the validation of the settings of `hoplite up`."""

import pytest

from hoplite_core.lifecycle import alerts
from hoplite_core.utils.channels import describe_invalid_url
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import AlertSettings
from tests.support.delivery import reserve_refusing_endpoint, run_cli
from tests.support.webhook import serve_webhook


@pytest.fixture(autouse=True)
def _disable_backoff(monkeypatch):
    monkeypatch.setattr(alerts, "_ATTEMPT_DELAYS_S", (0, 0, 0))


def test_send_alert_retries_and_skips_bad_urls_without_logging_urls(tmp_path, caplog):
    with serve_webhook(failure_count=2) as webhook, reserve_refusing_endpoint() as refusing_url:
        urls = ["nonsense://s3cret", f"{refusing_url.replace('http', 'json')}/s3cret", webhook.url]
        failures = alerts.send_alert(Workspace(tmp_path), AlertSettings(urls=urls), "failure", ["<b>one</b>", "two"])
    assert webhook.messages == [f"Hoplite: failure\n<b>one</b>\ntwo\nWorkspace: {tmp_path}"]
    invalid_url_failure, delivery_failure = failures
    assert invalid_url_failure == describe_invalid_url("Address 1 of alerts.urls")
    assert delivery_failure.startswith("Address 2 of alerts.urls did not accept")
    assert "s3cret" not in caplog.text


def test_run_alerts_on_invalid_settings_but_not_on_usage_error(tmp_path):
    with serve_webhook() as webhook:
        (tmp_path / "hoplite.toml").write_text(f'[alerts]\nurls = ["{webhook.url}"]\n')
        run_cli("run", "--budget", "soon", "--workspace", str(tmp_path)).get_error(2)
        (tmp_path / "hoplite.toml").write_text(f'[alerts]\nurls = ["{webhook.url}"]\n[keep]\nrun = 3\n')
        run_cli("run", "--workspace", str(tmp_path)).get_error()
    (alert,) = webhook.messages
    assert "'runs'" in alert


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ('[schedule]\ncron = "2 *"', "schedule.cron"),
        ('[schedule]\ncron = "0 0 31 2 *"', "0 0 31 2 *"),
        ('[schedule]\ncron = "0 2 */2 * 1-5"', "0 2 */2 * 1-5"),
        ('[schedule]\ntimezone = "Athens"', "'Athens'"),
        ("[ray]\npatience = 15", "ray.patience"),
        ('[mlflow]\nurl = "http://me:s3cret@host"', "mlflow.url"),
        ('[alerts]\nurls = ["json://host/s3cret\\n"]', "alerts.urls"),
        ('[up]\nhost = "0.0.0.0"', "HOPLITE_PASSWORD"),
    ],
)
def test_up_rejects_invalid_settings_without_printing_secrets(tmp_path, monkeypatch, section, expected):
    monkeypatch.delenv("HOPLITE_PASSWORD", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "hoplite.toml").write_text(section)
    error = run_cli("up", "--workspace", str(tmp_path)).get_error()
    assert expected in error
    assert "s3cret" not in error
