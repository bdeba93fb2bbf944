"""The password and the certificate of a page that is open to the network."""

import hashlib
import ipaddress
import logging
import secrets
import socket
import ssl
from datetime import UTC, datetime
from pathlib import Path

from edge_agent.common.schema import read_text
from edge_agent.common.storage import write_atomically
from edge_agent.errors import UserError
from edge_agent.outputs.settings import WebSettings, is_loopback
from edge_agent.web.accounts import MIN_PASSWORD_LENGTH

_log = logging.getLogger(__name__)


def load_web_password(settings: WebSettings, state_dir: Path) -> str | None:
    """Return the required password. Beyond loopback, one is generated if the config has none."""
    password = settings.read_password()
    if password is None and not is_loopback(settings.host):
        path = state_dir / "web-password"
        if not path.exists():
            write_atomically(path, f"{secrets.token_urlsafe(15)}\n".encode())
        _log.info("log in with any user name and the password in %s", path)
        password = read_text(path).strip()
    if password is not None and len(password) < MIN_PASSWORD_LENGTH:
        raise UserError(
            f"web: the password is too short; use {MIN_PASSWORD_LENGTH} characters or more"
        )
    return password


def create_tls_context(settings: WebSettings, state_dir: Path) -> ssl.SSLContext | None:
    """Beyond loopback, a certificate is generated if the config has none."""
    certificate, key = settings.certificate, settings.key
    if not certificate:
        if is_loopback(settings.host):
            return None
        certificate, key = state_dir / "web-certificate.pem", state_dir / "web-key.pem"
        if not (certificate.exists() and key.exists()):
            write_self_signed_certificate(certificate, key, settings.host)
        digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(read_text(certificate))).digest()
        _log.info("the self-signed certificate's SHA-256 is %s", digest.hex(":").upper())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise UserError(
            f"web: cannot load {certificate} and its key ({error.strerror}); "
            "give readable PEM files without a passphrase"
        ) from None
    return context


def write_self_signed_certificate(
    certificate: Path, key: Path, host: str, *, local_names: bool = True
) -> None:
    """Write a certificate for `host` and, with `local_names`, for this machine's own names."""
    # Imported late: a page on loopback never needs it, and it would slow every start.
    import psutil
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    hostname = socket.gethostname()
    local_hosts = {hostname, f"{hostname}.local", "localhost"} | {
        address.address
        for addresses in psutil.net_if_addrs().values()
        for address in addresses
        if address.family == socket.AF_INET
    }
    names: list[x509.GeneralName] = []
    for name in sorted(local_hosts | {host} if local_names else {host}):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(name)))
        except ValueError:
            names.append(x509.DNSName(name))
    private_key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "edge-agent")])
    # Fixed dates, since the clock may read 1970 at a first boot. The end means "never" (RFC 5280).
    start = datetime(2020, 1, 1, tzinfo=UTC)
    end = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
    signed_certificate = (
        x509.CertificateBuilder(
            subject, subject, private_key.public_key(), x509.random_serial_number(), start, end
        )
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .sign(private_key, hashes.SHA256())
    )
    pem, encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    certificate.unlink(missing_ok=True)  # An interruption must not pair it with the new key.
    write_atomically(
        key, private_key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption)
    )
    write_atomically(certificate, signed_certificate.public_bytes(pem), 0o644)
