"""The token and the TLS files of each end, checked before anything listens or connects."""

import codecs
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from millpond_core.errors import ConfigError
from millpond_core.system import made_token
from millpond_core.system.address import Address


@dataclass(frozen=True)
class ServerAccess:
    """Whom a server lets in, and its TLS files. Making one raises `ConfigError` for a bad file."""

    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    tls_cert: str | Path | None = None
    tls_key: str | Path | None = None

    def __post_init__(self) -> None:
        _check_token(self.token)
        self.key_and_chain()

    def check_listening(self, address: Address) -> None:
        """Refuses to let other machines in with no token, unless `insecure` is set."""
        if not (made_token.is_possible(address) or self.token or self.insecure):
            raise ConfigError(
                f"other machines could reach {address}: set a token (MILLPOND_TOKEN, or "
                "--token-file), or allow anyone with --insecure"
            )

    def key_and_chain(self) -> tuple[bytes, bytes] | None:
        """Returns the private key and the certificate chain as PEM, or None if TLS is off.

        They are checked here, because gRPC would not say what is wrong with them.
        """
        if not (self.tls_cert or self.tls_key):
            return None
        if not (self.tls_cert and self.tls_key):
            raise ConfigError("TLS needs both a certificate (--tls-cert) and its key (--tls-key)")
        chain = _read_certificates(self.tls_cert)
        key = _read(self.tls_key, "TLS key")

        def refuse_password() -> NoReturn:
            raise ConfigError(f"the TLS key {self.tls_key} has a password, which gRPC cannot use")

        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.tls_cert, self.tls_key, refuse_password)
        except ssl.SSLError:
            raise ConfigError(
                f"{self.tls_key} is not the private key, as PEM, of the certificate {self.tls_cert}"
            ) from None
        return key, chain


@dataclass(frozen=True)
class ClientAccess:
    """How a client reaches its server. Making one raises `ConfigError` for a bad file."""

    token: str | None = field(default=None, repr=False)
    tls_ca: str | Path | None = None
    tls_name: str | None = None
    shared_memory: bool = True

    def __post_init__(self) -> None:
        _check_token(self.token)
        if self.trusted() is None and self.tls_name:
            raise ConfigError("--tls-name needs --tls-ca, which is what turns TLS on")

    def trusted(self) -> bytes | None:
        """Returns the certificates to trust as PEM, or None if TLS is off."""
        return _read_certificates(self.tls_ca) if self.tls_ca else None


def read_token(path: Path) -> str:
    """Reads a token file, whatever byte-order mark or line ending an editor gave it."""
    data = _read(path, "token file")
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
    if not (token := data.decode(encoding, "replace").strip()):
        raise ConfigError(f"the token file {path} is empty")
    return token


def _check_token(token: str | None) -> None:
    if not all("!" <= character <= "~" for character in token or ""):
        raise ConfigError("the token may hold only printable ASCII characters, and no spaces")


def _read(path: str | Path, noun: str) -> bytes:
    try:
        # OpenSSL skips a byte-order mark, and gRPC does not.
        return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ConfigError(f"cannot read the {noun} {path}: {error.strerror}") from None


def _read_certificates(path: str | Path) -> bytes:
    data = _read(path, "TLS certificate")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ConfigError(f"{path} holds no TLS certificate as PEM") from None
    return data
