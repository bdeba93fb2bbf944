"""Send one event to one URL. No message or log record of this module contains the URL."""

import base64
import logging
import threading
from datetime import datetime
from typing import Protocol

from edge_agent.errors import UserError
from edge_agent.outputs.settings import NotificationSettings
from edge_agent.outputs.status import Json

TIMEOUT_S = 10.0
_CONTENT_ERROR_STATUSES = (400, 409, 413, 422)


class DeliveryError(UserError):
    """The receiver did not accept the event."""


class ContentRejectedError(DeliveryError):
    """The receiver refused this event, and may accept others."""


class Sender(Protocol):
    def send_event(self, event: Json, jpeg: bytes | None) -> None:
        """Block until the receiver accepts `event`, or raise `DeliveryError`. Thread-safe."""


def create_sender(settings: NotificationSettings) -> Sender:
    """Import the URL's library, which may take seconds. Raises `UserError` for an invalid URL."""
    for name in ("apprise", "urllib3"):  # Their records quote URLs and responses.
        logging.getLogger(name).propagate = False
    url = settings.read_url()
    if url.lower().startswith(("http://", "https://")):
        return _WebhookSender(url, str(settings.ca_file) if settings.ca_file else True)
    return _AppriseSender(url)


def format_text(event: Json) -> tuple[str, str]:
    """Return a title and a body. The body has the event's local time, as delivery may be late."""
    subject = f"{event['name']} {event['type']}" if event["type"] != "test" else "test"
    prefix = "Ended: " if event["state"] == "end" else ""
    prefix = "Not acknowledged: " if event.get("escalated") else prefix
    region = event.get("area") or event.get("camera") or event.get("peer")
    location = "/".join(filter(None, (event["device"], region)))
    local_time = datetime.fromisoformat(event["time"]).astimezone()
    body = f"{event['message']}\n{local_time:%Y-%m-%d %H:%M:%S %Z}"
    if suppressed_count := event.get("suppressed"):
        body += f"\nRepetitions during the cooldown: {suppressed_count}"
    return f"{prefix}{subject} at {location}", body


class _WebhookSender:
    def __init__(self, url: str, verify: str | bool) -> None:
        import requests

        try:
            requests.Request("POST", url).prepare()
        except ValueError:
            raise UserError("url is not a valid HTTP URL; check its host and port") from None
        self._url, self._verify = url, verify

    def send_event(self, event: Json, jpeg: bytes | None) -> None:
        import requests

        try:
            # A redirect would turn the POST into a GET without the event, and still succeed.
            with requests.post(
                self._url,
                json=event | ({"image_jpeg": base64.b64encode(jpeg).decode()} if jpeg else {}),
                timeout=TIMEOUT_S,
                verify=self._verify,
                allow_redirects=False,
                stream=True,
            ) as response:
                status = response.status_code
        except requests.exceptions.SSLError:
            raise DeliveryError("TLS failed; check the certificate, or set ca_file") from None
        except requests.Timeout:
            raise DeliveryError(f"no response in {TIMEOUT_S:g} s; check the receiver") from None
        except (requests.RequestException, ValueError):
            raise DeliveryError("the connection failed; check url and the receiver") from None
        except OSError:
            raise DeliveryError("ca_file cannot be read; check its path") from None
        if status // 100 != 2:
            error_class = (
                ContentRejectedError if status in _CONTENT_ERROR_STATUSES else DeliveryError
            )
            raise error_class(f"the response was HTTP {status}; check url and the receiver's log")


class _AppriseSender:
    def __init__(self, url: str) -> None:
        import apprise

        # Without an image mask, messages link to no icon on Apprise's web site.
        asset = apprise.AppriseAsset(app_id="edge-agent", image_url_mask="", image_url_logo="")
        self._client, self._lock = apprise.Apprise(asset=asset), threading.Lock()
        if not self._client.add([url]):
            raise UserError("Apprise does not accept url; check its scheme and its format")

    def send_event(self, event: Json, jpeg: bytes | None) -> None:
        from apprise import NotifyFormat, NotifyType
        from apprise.attachment.memory import AttachMemory

        title, body = format_text(event)
        if event["state"] == "end" or event["type"] == "test":
            notify_type = NotifyType.INFO
        elif event["name"] == "critical" or event["type"] == "fault":
            notify_type = NotifyType.FAILURE
        else:
            notify_type = NotifyType.WARNING
        attachment = AttachMemory(jpeg, "camera.jpg", "image/jpeg") if jpeg else None
        with self._lock:
            result = self._client.notify(
                body, title, notify_type, body_format=NotifyFormat.TEXT, attach=attachment
            )
        if not result:
            raise DeliveryError(
                "the service is unreachable or refused the message; "
                "run `apprise -vv -b test URL` for the cause"
            )
